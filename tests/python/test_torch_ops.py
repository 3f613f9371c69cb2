"""The ops as `torch.ops`, and under `torch.compile`."""

import copy
import importlib
import runpy
from unittest import mock

import numpy as np
import pytest
import torch

import qmill
from qmill._ops.registry import TRACEABLE
from support.blocks import random_blocks

ROWS, COLS, EXPERTS = 96, 256, 4
CASES = [*TRACEABLE, "matmul fused", "prepare_qkv in place"]
CASES += ["matmul_into", "rms_norm_into", "softmax_into"]
CASES += ["route shared", "expert_feed_forward clamped"]


def blocks_of(rows):
    return random_blocks(np.random.default_rng(0), "Q4_K", rows, COLS)


def randn(*shape, device="cpu"):
    return torch.randn(shape).to(device)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def calls(device):
    """For each op, a function of x [tokens, COLS] that calls it. They start from one state."""
    torch.manual_seed(0)
    w = qmill.Weight.from_gguf(blocks_of(ROWS), "Q4_K", device)
    gate_up, down = (
        qmill.Weight.from_gguf(blocks_of(EXPERTS * n).reshape(EXPERTS, n, -1), "Q4_K", device)
        for n in (2 * COLS, ROWS)
    )
    square = qmill.Weight.from_gguf(randn(ROWS, ROWS), "F32", device)
    vector, taps = randn(COLS, device=device), randn(COLS, 3, device=device)

    def ids(x):
        return x[:, :EXPERTS].argsort()[:, :2].int()

    def rg_lru(x):
        state = x[None, 0].clone()
        x = x[None]
        return qmill.rg_lru(x, vector, x, -x, state, x, vector, resume=True), state

    def gated_delta_rule(x):
        state, x, two = x.new_ones(1, 2, 8, 16), x[None], vector[:2]
        q, k, v, a, b = x[..., :52].split([8, 8, 32, 2, 2], -1)
        norm = {"z": v, "norm_weight": vector[:16], "norm_eps": 0.1, "head_order": "tiled"}
        return qmill.gated_delta_rule(q, k, v, a, b, two, two, state, True, **norm), state

    def convolved_delta_rule(x):
        past, state, two = x.new_ones(1, 2, 48), x.new_ones(1, 2, 8, 16), vector[:2]
        qkv, a, b = x[None, :, :52].split([48, 2, 2], -1)
        out = qmill.convolved_delta_rule(qkv, taps[:48], past, a, b, two, two, state, True)
        return out, past, state

    def causal_conv(x):
        state, one = x[None, :2].clone(), x.new_ones(1, dtype=torch.int32)
        return qmill.causal_conv(x, taps, state, vector, one, ends=one * x.shape[0]), state

    def attention(x):
        q = x.view(1, -1, 8, 32)
        options = {"block_sparsity": qmill.BlockSparsity(4, 2, 3), "sink_logits": vector[:8]}
        return qmill.attention(
            q, q[:, :, :2], q[:, :, 2:4], True, window=9, return_lse=True, **options
        )

    rope = qmill.Rope(24, sections=(4, 4, 4), hadamard=True, device=device)
    table = torch.tensor([[1, 0]], dtype=torch.int32, device=device)
    cache = qmill.KvCache(2, 2, 32, "int8", value_type="nvfp4", device=device)
    every = torch.arange(128, dtype=torch.int32, device=device)
    cache.write(every, *randn(2, 128, 2, 32, device=device))

    def count(x):
        return table[0, :1] * x.shape[0]

    def slots(x):
        return every[: x.shape[0]]

    def heads(x):
        return x.view(-1, 8, 32)

    def cache_write(x):
        cache.write(slots(x), heads(x)[:, :2], heads(x)[:, 2:4])
        return cache.read(every)

    def cache_move(x):
        cache.write(slots(x), heads(x)[:, :2], heads(x)[:, 2:4])
        cache.move(slots(x), slots(x) + 3, rope=rope, shifts=slots(x))
        return cache.read(slots(x) + 3)

    def cache_self_attention(x):
        starts = table[0].flip(0) * x.shape[0]
        out = cache.self_attention(x, table, count(x), starts, rope=rope, soft_cap=3)
        return out, cache.read(every)

    def prepare_qkv(x):
        starts, out = table[0].flip(0) * x.shape[0], torch.zeros_like(heads(x))
        options = {"rope": rope, "bias": vector.view(8, 32), "cache": cache, "page_table": table}
        return qmill.prepare_qkv(heads(x), out, 2, count(x), starts, **options), cache.read(every)

    def prepare_qkv_in_place(x):
        qkv = heads(x).clone()
        return qmill.prepare_qkv(qkv, qkv, 2, slots(x) + 1, rope=rope)

    def softmax_into(x):
        scores = x.view(1, 2, -1, COLS // 2).clone()
        return qmill.softmax(scores, out=scores, scale=0.5), scores

    def scatter_heads(x):
        sent, received = x.new_zeros(2, 4, x.shape[0], 3, 32)
        qmill.scatter_heads(heads(x), sent[:, :, 1:], own=received[2, :, 1:], rank=2)
        return sent, received

    def matmul_into(x):
        out = x.clone()
        qmill.matmul(x, w, out=out[:, 8 : 8 + ROWS], accumulate=True)
        return out

    def rows(x):
        return torch.stack([slots(x).flip(0), slots(x) * 0 - 1])

    return {
        "cache_attention": lambda x: cache.attention(
            heads(x)[None].bfloat16(), table, count(x) + 9, True, window=7
        ),
        "cache_move": cache_move,
        "cache_read": lambda x: cache.read(slots(x), "float16"),
        "cache_self_attention": cache_self_attention,
        "cache_write": cache_write,
        "prepare_qkv": prepare_qkv,
        "prepare_qkv in place": prepare_qkv_in_place,
        "rotate": lambda x: rope(heads(x), slots(x)[:, None] * every[1:4]),
        "softmax": lambda x: qmill.softmax(x[None, None], True, mask=x > -1),
        "softmax_into": softmax_into,
        "rms_norm": lambda x: qmill.rms_norm(x, vector, 0.5),
        "rms_norm_into": lambda x: qmill.rms_norm(x, vector, out=x.clone(), accumulate=True),
        "convert": lambda x: qmill.convert(x, torch.zeros_like(x, dtype=torch.int8), gain=vector),
        "scatter_heads": scatter_heads,
        "gather_heads": lambda x: qmill.gather_heads(
            x.view(4, -1, 2, 32), torch.zeros_like(heads(x))
        ),
        "join_sequences": lambda x: qmill.join_sequences(
            x.view(2, -1, 4, 32), x.new_zeros(x.shape[0], 4, 32), rows(x)
        ),
        "cut_sequences": lambda x: qmill.cut_sequences(
            heads(x), x.new_ones(2, *heads(x).shape), rows(x)
        ),
        "matmul_into": matmul_into,
        "attention": attention,
        "matmul": lambda x: qmill.matmul(x, w, bias=vector[:ROWS], out_dtype=torch.bfloat16),
        "matmul fused": lambda x: qmill.matmul(
            x, w, norm_weight=vector, lora=(w, square), activation="silu"
        ),
        "quantize_activations": lambda x: qmill.quantize_activations(x, norm_weight=vector),
        "batched_matmul": lambda x: qmill.batched_matmul(x.expand(1, EXPERTS, -1, -1), down),
        "gather_rows": lambda x: qmill.gather_rows(w, ids(x)),
        "route": lambda x: qmill.route(x, 3, score="sigmoid"),
        "route shared": lambda x: qmill.route(x, 3, bias=vector, scales=vector, shared=True),
        "expert_feed_forward clamped": lambda x: qmill.expert_feed_forward(
            x,
            gate_up,
            down,
            x[:, :2],
            ids(x),
            down_bias=vector[:ROWS].expand(EXPERTS, -1),
            swiglu_limit=1.0,
            bf16_intermediates=True,
        ),
        "expert_matmul": lambda x: qmill.expert_matmul(x[:, None], down, ids(x)),
        "expert_feed_forward": lambda x: qmill.expert_feed_forward(
            x, gate_up, down, x[:, :2], ids(x)
        ),
        "routed_feed_forward": lambda x: qmill.routed_feed_forward(
            x, gate_up, down, x[:, :EXPERTS], 2
        ),
        "convolved_delta_rule": convolved_delta_rule,
        "rg_lru": rg_lru,
        "gated_delta_rule": gated_delta_rule,
        "causal_conv": causal_conv,
    }


def as_if_compiling():
    return mock.patch("torch.compiler.is_compiling", return_value=True)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.arguments = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "qmill":
            self.arguments[function] = copy.deepcopy(args)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", CASES)
def test_an_op_passes_opcheck(device, name):
    call = calls(device)[name]
    with as_if_compiling(), Recorder() as recorder:
        call(randn(5, COLS, device=device))
    op = getattr(torch.ops.qmill, name.split()[0]).default
    torch.library.opcheck(op, recorder.arguments[op])


@pytest.mark.parametrize("name", CASES)
def test_an_op_compiles_into_one_graph_for_any_token_count(device, name):
    ours, eager = compiled(calls(device)[name]), calls(device)[name]
    for tokens in (5, 9, 71):
        x = randn(tokens, COLS, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 71 else "default"):
            assert_same(ours(x), eager(x))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_too_old_a_torch_is_named(monkeypatch):
    importlib.import_module("qmill.torch")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match=r"needs Torch 2\.10 or later, and this is 2\.9\.1"):
        runpy.run_module("qmill._ops.torch_library")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_op_runs_on_its_tensors_gpu_and_leaves_the_current_one(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(5, COLS)
    ours, expected = (calls(device)[name](x.to(device)) for device in ("cuda:1", "cuda:0"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_device=False)


def test_scalars_and_objects_may_change_between_compiled_calls():
    def call(x, rope, scale, window):
        x = rope(x, torch.arange(9, dtype=torch.int32))[None]
        return qmill.attention(x, x, x, scale=scale, window=window)

    ours, x = compiled(call), randn(9, 2, 8)
    for n in (2, 3, 4):
        rope = qmill.Rope(2 * n, scaling={"attention_factor": n / 3}, device="cpu")
        assert_same(ours(x, rope, 1 / n, n), call(x, rope, 1 / n, n))


def test_a_compiled_call_takes_a_number_from_numpy():
    def attend(q):
        return qmill.attention(q, q, q, scale=1 / np.sqrt(5))

    q = torch.randn(1, 3, 2, 8)
    assert torch.equal(torch.compile(attend, backend="aot_eager")(q), attend(q))


def test_a_chain_compiles_as_its_products(device):
    w = qmill.Weight.from_gguf(blocks_of(COLS), "Q4_K", device)

    def chain(x):
        first, second = torch.empty_like(x), torch.empty_like(x)
        qmill.matmul_chain({"x": x, "w": w, "out": first}, {"x": first, "w": w, "out": second})
        return second

    x = randn(5, COLS, device=device)
    assert_same(compiled(chain)(x), qmill.matmul(qmill.matmul(x, w), w))
    assert_same(chain(x), compiled(chain)(x))


def test_a_token_count_may_depend_on_data():
    call = calls("cpu")["matmul"]
    x = randn(9, COLS)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(compiled(lambda x: call(x[x[:, 0] > 0]))(x), call(x[x[:, 0] > 0]))


def test_a_cache_made_in_inference_mode_compiles_outside_it():
    with torch.inference_mode():
        call = calls("cpu")["cache_write"]
    x = randn(5, COLS)
    assert_same(compiled(call)(x), calls("cpu")["cache_write"](x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_op_replays_in_a_cuda_graph(name):
    call, x, graph = calls("cuda")[name], randn(70, COLS, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), as_if_compiling():
        result = call(x)
    x.normal_()
    graph.replay()
    assert_same(result, calls("cuda")[name](x))


@pytest.mark.parametrize("name", ["matmul", "attention", "rotate", "rg_lru", "cache_write"])
def test_asking_an_op_for_a_gradient_is_an_error(name):
    call = calls("cpu")[name]
    with as_if_compiling(), pytest.raises((RuntimeError, ValueError), match="no gradient"):
        call(randn(5, COLS).requires_grad_())[0].sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: qmill.attention(x, x, x, windw=1), TypeError, "keyword argument 'windw'"),
        (lambda x: qmill.attention(x, x, x, q=x), TypeError, "keyword argument 'q'"),
        (lambda x: qmill.attention(x, x, x, True, x), TypeError, "at most 4 positional"),
        (lambda x: qmill.attention(x, x, None), ValueError, "v cannot be a NoneType"),
        (lambda x: qmill.matmul(x, x), ValueError, "w cannot be a Tensor"),
    ],
)
def test_wrong_arguments_are_named_while_compiling(call, error, message):
    with as_if_compiling(), pytest.raises(error, match=message):
        call(randn(1, 2, 2, 8))
