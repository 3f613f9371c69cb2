"""The modules of `qmill.torch`."""

import copy
import io
import sys

import accelerate
import numpy as np
import pytest
import torch
from torch import nn

import qmill
from qmill.torch import Linear
from qmill.torch._modules import Embedding
from support.blocks import decode, random_blocks, row_error

ROWS, COLS = 96, 256


def blocks_of(rows=ROWS, cols=COLS, seed=0):
    return random_blocks(np.random.default_rng(seed), "Q4_K", rows, cols)


def linear(device, seed=0):
    bias = torch.randn(ROWS, generator=torch.Generator().manual_seed(seed))
    return Linear.from_gguf(blocks_of(seed=seed), "Q4_K", bias, device)


def randn(*shape, device="cpu"):
    return torch.randn(shape).to(device)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def test_gather_rows_decodes_exactly(device):
    w = qmill.Weight.from_gguf(blocks_of(), "Q4_K", device)
    ids = torch.tensor([[3, ROWS - 1], [ROWS, 3]], dtype=torch.int32, device=device)
    table = np.concatenate([decode(blocks_of(), "Q4_K"), np.zeros((1, COLS))])
    np.testing.assert_array_equal(qmill.gather_rows(w, ids).cpu(), table[ids.cpu()])


def test_linear_matches_the_layer_that_it_quantizes(device):
    dense = nn.Linear(COLS, ROWS).to(device)
    x = randn(2, 3, COLS, device=device)
    # Weights, and a CPU's activations, are rounded to 8 bits. Each errs by under 4 / 127 / 12^0.5.
    assert row_error(Linear.from_linear(dense)(x).cpu(), dense(x).detach().cpu()) < 0.013


def test_linear_runs_with_gradients_enabled_and_refuses_the_backward_pass():
    layer, x = linear("cpu"), randn(3, COLS)
    y = layer(x.clone().requires_grad_())
    assert torch.equal(y, layer(x))
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


def test_linear_compiles(device):
    model = nn.Sequential(linear(device))
    x = randn(2, 3, COLS, device=device)
    # On a CPU, Inductor would spend a minute on probing the C++ compiler.
    backend = "inductor" if device == "cuda" else "aot_eager"
    assert torch.equal(torch.compile(model, fullgraph=True, backend=backend)(x), model(x))


def test_one_compiled_function_serves_layers_of_several_shapes():
    apply = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    for rows, cols in [(8, 256), (16, 512), (24, 768)]:
        layer, x = Linear.from_gguf(blocks_of(rows, cols), "Q4_K"), randn(3, cols)
        assert torch.equal(apply(layer, x), layer(x))


def test_a_layer_on_the_meta_device_gives_shapes_and_refuses_real_inputs():
    layer = linear("cpu").to("meta")
    assert layer(randn(2, 3, COLS, device="meta")).shape == (2, 3, ROWS)
    with pytest.raises(ValueError, match="on cpu and meta"):
        layer(randn(3, COLS))
    with pytest.raises(ValueError, match="on cpu and meta"):
        Embedding(layer.weight, torch.float32)(torch.tensor([1]))


def test_linear_exports():
    model, x = nn.Sequential(linear("cpu")), randn(3, COLS)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_change_of_type_rounds_neither_weight_nor_bias():
    x = randn(3, COLS).bfloat16()
    for convert in (nn.Module.half, lambda layer: layer.type(torch.bfloat16)):
        assert torch.equal(convert(linear("cpu"))(x), linear("cpu")(x))


def test_the_state_dict_holds_gguf_blocks_and_loads_again(device):
    source = nn.Sequential(linear(device))
    state = source.state_dict()
    assert list(state) == ["0.weight", "0.bias"]
    np.testing.assert_array_equal(state["0.weight"], blocks_of())

    x = randn(3, COLS, device=device)
    for target in (linear(device, seed=1), linear("cpu", seed=1).to("meta")):
        model = nn.Sequential(target)
        model.load_state_dict(state, assign=target.weight.packed.is_meta)
        assert torch.equal(model.to(device)(x), source(x))


@pytest.mark.parametrize("kind", ["gptq", "awq"])
def test_a_grouped_layer_saves_and_loads_its_checkpoints_tensors(device, kind):
    def tensors():
        packed = (COLS // 8, ROWS) if kind == "gptq" else (COLS, ROWS // 8)
        shapes = {"qweight": packed, "qzeros": (COLS // 64, ROWS // 8)}
        words = {name: torch.randint(2**32, shape).int() for name, shape in shapes.items()}
        return words | {"scales": torch.rand(COLS // 64, ROWS).half() / 64}

    make = getattr(Linear, f"from_{kind}")
    given = tensors() | ({"g_idx": torch.randperm(COLS).int() // 64} if kind == "gptq" else {})
    source = make(**given, group_size=64).to(device)
    torch.testing.assert_close(dict(source.state_dict()), given, rtol=0, atol=0)

    x = randn(3, COLS, device=device)
    weight = getattr(qmill.Weight, f"from_{kind}")(**given, group_size=64, device=device)
    target = make(**tensors(), group_size=64, device=device)
    target.load_state_dict(source.state_dict())
    for layer in (source, torch.compile(target, fullgraph=True, backend="aot_eager")):
        assert torch.equal(layer(x), qmill.matmul(x, weight))


def test_a_wrong_state_dict_is_named():
    state = linear("cpu").state_dict()
    with pytest.raises(RuntimeError, match=r"cannot load weight.*\(8, 256\)"):
        linear("cpu").load_state_dict(state | {"weight": state["weight"][:8]})
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        linear("cpu").load_state_dict({"bias": state["bias"]})


def test_a_pickle_holds_gguf_blocks_and_loads_again(device):
    layer, file, x = linear(device), io.BytesIO(), randn(3, COLS, device=device)
    torch.save(layer, file)
    assert blocks_of().tobytes() in file.getvalue()
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


@pytest.mark.gpu
def test_linear_moves_between_devices_by_any_means():
    x = randn(3, COLS)
    on_cpu, on_gpu = linear("cpu")(x), linear("cuda")(x.cuda())
    layer = linear("cpu").cuda()
    assert torch.equal(layer(x.cuda()), on_gpu)
    assert torch.equal(layer.cpu().cuda()(x.cuda()), on_gpu)
    np.testing.assert_array_equal(layer.cpu().state_dict()["weight"], blocks_of())
    assert torch.equal(layer(x), on_cpu)
    for buffer in layer.buffers():  # As diffusers' group offloading does.
        buffer.data = buffer.data.cuda()
    assert torch.equal(layer(x.cuda()), on_gpu)


def test_a_replica_for_data_parallel_multiplies_by_its_own_copy(monkeypatch):
    def broadcast(tensors, devices, detach):  # Torch's own needs a GPU for each replica.
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    module = sys.modules[nn.parallel.replicate.__module__]
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    layer, x = linear("cpu"), randn(3, COLS)
    replicas = nn.parallel.replicate(layer, [0, 1])
    layer.load_state_dict(linear("cpu", seed=1).state_dict())
    assert torch.equal(layer(x), linear("cpu", seed=1)(x))
    for replica in replicas:
        assert torch.equal(replica(x), linear("cpu")(x))


def test_linear_runs_under_accelerates_offloading(device):
    x = randn(3, COLS, device=device)
    expected = nn.functional.layer_norm(linear(device)(x), [ROWS])
    whole, by_layer = (nn.Sequential(linear("cpu"), nn.LayerNorm(ROWS)) for _ in range(2))
    accelerate.cpu_offload_with_hook(whole, device)
    accelerate.cpu_offload(by_layer, torch.device(device), offload_buffers=True)
    for model in (whole, by_layer):
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Linear(torch.zeros(2, 32)), "must be a qmill.Weight"),
        (lambda: Linear.from_gguf(blocks_of(), "Q4_K", torch.zeros(3)), r"bias has shape \[3\]"),
        (lambda: linear("cpu")(randn(2, 7)), "takes 256 columns"),
        (lambda: linear("cpu")(randn(2, COLS).double()), "float64"),
    ],
)
def test_bad_arguments_are_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.parametrize("keys", [5, 12, 20])
@pytest.mark.parametrize("kind", ["causal", "boolean", "additive"])
def test_scaled_dot_product_attention_equals_torchs(device, keys, kind):
    q, k, v = (randn(2, h, n, 32, device=device) for h, n in [(4, 12), (2, keys), (2, keys)])
    options = {
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": randn(12, keys, device=device) < 1},
        "additive": {"attn_mask": randn(2, 1, 1, keys, device=device)},
    }[kind] | {"scale": 0.3, "enable_gqa": True}
    expected = nn.functional.scaled_dot_product_attention(q, k, v, **options)
    ours = qmill.torch.scaled_dot_product_attention(q, k, v, **options)
    assert row_error(ours.cpu(), expected.cpu()) < 4 * 2**-11
