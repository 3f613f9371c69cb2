"""`qmill.matmul` with each kind of tensor, and in Torch's streams and graphs."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import qmill
from support.blocks import FORMATS, decode, random_blocks, row_error

ROWS, COLS = 200, 512


def make_weight(device, format="Q4_K", rows=ROWS, cols=COLS):
    """A weight, and its values in float64."""
    blocks = random_blocks(np.random.default_rng(0), format, rows, cols)
    return qmill.Weight.from_gguf(blocks, format, device), decode(blocks, format).astype(np.float64)


def activations(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Random values that every float type holds, and that lose nothing when a run of 32 is rounded
    to 8 bits."""
    codes = torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed))
    codes[..., ::32] = 127
    return (codes / 64).to(device, dtype)


def tolerance(dtype=torch.float32, format="Q4_K"):
    """Four roundings to 16 bits."""
    return 4 * 2.0 ** (-8 if dtype == torch.bfloat16 or format == "BF16" else -11)


def as_float64(tensor):
    return tensor.double().cpu().numpy()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_matches_float64(device, format):
    w, values = make_weight(device, format)
    for tokens in (1, 17, 130, 600):
        x = activations(tokens, COLS, device=device, dtype=torch.float16)
        error = row_error(as_float64(qmill.matmul(x, w)), as_float64(x) @ values.T)
        assert error < tolerance(x.dtype, format), tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 1, 3, 2)])
def test_output_has_the_inputs_type_and_leading_axes(device, dtype, leading):
    w, values = make_weight(device)
    x = activations(*leading, COLS, device=device, dtype=dtype)
    y = qmill.matmul(x, w)
    assert (y.shape, y.dtype, y.device) == ((*leading, ROWS), dtype, x.device)
    assert row_error(as_float64(y), as_float64(x) @ values.T) < tolerance(dtype)


@pytest.mark.parametrize("leading", [(0,), (2, 0), (0, 2), (2, 0, 3)])
def test_no_tokens_give_an_empty_output(device, leading):
    w, _ = make_weight(device)
    assert qmill.matmul(activations(*leading, COLS, device=device), w).shape == (
        *leading,
        ROWS,
    )


def test_bias_and_output_type(device):
    w, values = make_weight(device)
    x, bias = (
        activations(5, COLS, device=device, dtype=torch.float16),
        30 * activations(ROWS, device=device),
    )
    y = qmill.matmul(x, w, bias=bias, out_dtype=torch.float32)
    assert y.dtype == torch.float32
    expected = as_float64(x) @ values.T + as_float64(bias)
    assert row_error(as_float64(y), expected) < tolerance()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :, 1 : COLS + 1],
        lambda x: x[:, ::2, :COLS],
        lambda x: x[:, :3, ::2],
        lambda x: x[..., :COLS].transpose(0, 1),
        lambda x: x[0, 0, :COLS].expand(4, COLS),
    ],
)
def test_a_view_equals_its_copy(device, view):
    w, _ = make_weight(device)
    x = view(activations(2, 5, 2 * COLS, device=device, dtype=torch.float16))
    assert torch.equal(qmill.matmul(x, w), qmill.matmul(x.contiguous(), w))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numpy_gives_numpy(dtype):
    w, values = make_weight("cpu")
    whole = activations(2, 3, 2 * COLS).numpy().astype(dtype)
    whole.flags.writeable = False
    for x in (whole[0, 0, :COLS], whole[::-1, :, ::2]):
        y = qmill.matmul(x, w)
        assert (type(y), y.dtype) == (np.ndarray, dtype)
        assert row_error(y, x.astype(np.float64) @ values.T) < tolerance()


class Foreign:
    """A tensor of a framework that offers nothing but the array standard's DLPack calls."""

    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tensor.shape
        self.__dlpack__, self.__dlpack_device__ = (
            tensor.__dlpack__,
            tensor.__dlpack_device__,
        )

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(source):
        return Foreign(torch.from_dlpack(source))


def test_any_dlpack_tensor_gives_its_own_kind(device):
    w, _ = make_weight(device)
    x = activations(2, 3, COLS, device=device)
    y = qmill.matmul(Foreign(x), w)
    assert isinstance(y, Foreign)
    assert torch.equal(y.tensor, qmill.matmul(x, w))
    with pytest.raises(ValueError, match="contiguous"):
        qmill.matmul(Foreign(x[:, :2]), w)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((2, COLS + 1), np.float32), {}, f"{COLS + 1}.*{COLS}"),
        (np.zeros((), np.float32), {}, r"shape \[\]"),
        (np.zeros((2, COLS)), {}, "float64"),
        (np.zeros((2, COLS), np.int32), {}, "i32"),
        (np.zeros((2, COLS), ">f4"), {}, ">f4"),
        ([0.0] * COLS, {}, "list"),
        (np.zeros(COLS, np.float32), {"bias": np.zeros(3, np.float32)}, "bias"),
        (torch.zeros(COLS, requires_grad=True), {}, "gradient"),
    ],
)
def test_bad_arguments_are_refused(x, options, message):
    with pytest.raises(ValueError, match=message):
        qmill.matmul(x, make_weight("cpu")[0], **options)


def test_threads_agree(device):
    w, _ = make_weight(device)
    inputs = [activations(3, COLS, device=device, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: qmill.matmul(x, w), inputs))
    assert all(torch.equal(y, qmill.matmul(x, w)) for x, y in zip(inputs, outputs, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_works_in_a_forked_child():
    w, _ = make_weight("cpu")
    x = activations(64, COLS).numpy()
    expected = qmill.matmul(x, w)

    def in_child():
        np.testing.assert_array_equal(qmill.matmul(x, w), expected)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="x is on cpu and w is on cuda:0"):
        qmill.matmul(activations(1, COLS), make_weight("cuda")[0])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_runs_on_the_current_stream(tokens):
    w, _ = make_weight("cuda", rows=1024, cols=4096)
    source = activations(tokens, 4096, device="cuda", dtype=torch.float16)
    expected = qmill.matmul(source, w)
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        qmill.matmul(x, w)  # The first call on a stream may wait.
        torch.cuda._sleep(100_000_000)  # On any other stream, the product would read zeros.
        x.copy_(source)
        y = qmill.matmul(x, w)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_threads_on_the_default_stream_keep_small_workspaces_of_their_own():
    w, _ = make_weight("cuda", rows=1024, cols=4096)
    xs = [activations(tokens, 4096, device="cuda", seed=tokens) for tokens in (70, 300, 9000, 90)]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = [qmill.matmul(x, w) for x in xs]
        torch.cuda.synchronize()

    def all_match(_):
        return all(torch.equal(qmill.matmul(x, w), y) for x, y in zip(xs, expected, strict=True))

    before = torch.cuda.memory_allocated()
    assert all_match(0)
    assert torch.cuda.memory_allocated() - before <= 32 << 20
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(all_match, range(40)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_replays_with_new_inputs_after_its_thread_has_ended(tokens):
    w, _ = make_weight("cuda", rows=1024, cols=4096)
    x = torch.zeros(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()

    def capture():  # This is the stream's first product, so its context is made while capturing.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            return qmill.matmul(x * 2, w)

    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(capture).result()
    for seed in range(3):
        x.copy_(activations(*x.shape, seed=seed))
        graph.replay()
        assert torch.equal(y, qmill.matmul(x * 2, w))
