"""Models of real widths in Q4_K_M's mix of formats, which take the tuned GPU kernels that small
models do not. The reference is float32 Torch on weights that `gguf` decodes."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import qmill
from qmill._engine import Engine, LoadOptions, Request
from support.blocks import decode, random_matrix, row_error
from support.families import assert_logprobs_match
from support.gguf_files import finish, llama_writer
from support.requests import run

pytestmark = pytest.mark.gpu

HEADS, KV_HEADS, VOCAB = 32, 8, 4096
THETA, EPS = 500000.0, 1e-5
TOLERANCE = 0.01


class Size(NamedTuple):
    hidden: int
    feed_forward: int
    layers: int


TWO_LAYERS_OF_8B = Size(4096, 14336, 2)
ALL_LAYERS_OF_1B = Size(2048, 8192, 16)


def matrices(size):
    hidden, width, kv_width = size.hidden, size.feed_forward, size.hidden // HEADS * KV_HEADS
    yield "token_embd", "Q4_K", VOCAB, hidden
    yield "output", "Q6_K", VOCAB, hidden
    for layer in range(size.layers):
        finer = "Q4_K" if layer % 2 else "Q6_K"
        yield f"blk.{layer}.attn_q", "Q4_K", hidden, hidden
        yield f"blk.{layer}.attn_k", "Q4_K", kv_width, hidden
        yield f"blk.{layer}.attn_v", finer, kv_width, hidden
        yield f"blk.{layer}.attn_output", "Q4_K", hidden, hidden
        yield f"blk.{layer}.ffn_gate", "Q4_K", width, hidden
        yield f"blk.{layer}.ffn_up", "Q4_K", width, hidden
        yield f"blk.{layer}.ffn_down", finer, hidden, width


class WideModel:
    def __init__(self, path, size, device="cuda"):
        self.path, self.size, self.device = path, size, device
        config = transformers.LlamaConfig(
            hidden_size=size.hidden,
            intermediate_size=size.feed_forward,
            num_hidden_layers=size.layers,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            max_position_embeddings=4096,
            rms_norm_eps=EPS,
        )
        writer = llama_writer(path, config, THETA)
        rng = np.random.default_rng(0)
        values = {}
        with ThreadPoolExecutor() as pool:
            for name, format, rows, cols in matrices(size):
                blocks = random_matrix(rng, format, rows, cols)
                kind = gguf.GGMLQuantizationType[format]
                writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
                values[name] = pool.submit(decode, blocks, format)
        values = {name: future.result() for name, future in values.items()}
        norms = [f"blk.{i}.{part}_norm" for i in range(size.layers) for part in ("attn", "ffn")]
        for name in [*norms, "output_norm"]:
            values[name] = rng.uniform(0.5, 1.5, size.hidden).astype(np.float32)
            writer.add_tensor(f"{name}.weight", values[name])
        finish(writer)
        self.weights = {name: torch.from_numpy(v).to(device) for name, v in values.items()}

    def logits(self, ids):
        w, head_dim = self.weights, self.size.hidden // HEADS
        frequencies = THETA ** -(torch.arange(0, head_dim, 2).double() / head_dim)
        angles = torch.outer(torch.arange(len(ids)).double(), frequencies)
        turns = torch.polar(torch.ones_like(angles), angles).to(self.device, torch.complex64)

        def norm(x, name):
            return rms_norm(x, [self.size.hidden], w[name], EPS)

        def heads(x, name):
            return (x @ w[name].T).view(len(ids), -1, head_dim).transpose(0, 1)

        def rope(x):
            pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2)

        x = w["token_embd"][list(ids)]
        for block in (f"blk.{layer}" for layer in range(self.size.layers)):
            h = norm(x, f"{block}.attn_norm")
            q, k, v = (heads(h, f"{block}.attn_{part}") for part in "qkv")
            o = scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True, enable_gqa=True)
            x = x + o.transpose(0, 1).flatten(1) @ w[f"{block}.attn_output"].T
            h = norm(x, f"{block}.ffn_norm")
            gated = silu(h @ w[f"{block}.ffn_gate"].T) * (h @ w[f"{block}.ffn_up"].T)
            x = x + gated @ w[f"{block}.ffn_down"].T
        return (norm(x, "output_norm") @ w["output"].T).cpu().numpy()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return WideModel(tmp_path_factory.mktemp("wide") / "wide.gguf", TWO_LAYERS_OF_8B)


@pytest.fixture
def check(record_property):
    def within_tolerance(actual, expected, tolerance=TOLERANCE):
        error = row_error(actual, expected)
        record_property("error", float(error))
        assert error < tolerance

    return within_tolerance


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


@pytest.mark.parametrize(("tokens", "chunk"), [(2048, 2048), (700, 300), (9, 2048)])
def test_prefill(wide, check, tokens, chunk):
    ids = random_ids(tokens)
    check(qmill.Model(wide.path, "cuda", chunk=chunk).logits(ids), wide.logits(ids))


@pytest.mark.parametrize(
    "lengths",
    [[500], [4], [7] * 5, [1, 98, 195], [1 + 97 * seed % 400 for seed in range(33)]],
    ids=["one", "short", "five-short", "three", "thirty-three"],
)
def test_requests(wide, lengths):
    engine = Engine(wide.path, LoadOptions("cuda", context=576))
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    requests = [Request(prompt, 40 - i, logprobs=20) for i, prompt in enumerate(prompts)]
    for prompt, result in zip(prompts, run(engine, requests), strict=True):
        expected = wide.logits(prompt + result.tokens)[len(prompt) - 1 : -1]
        assert_logprobs_match(result, expected, TOLERANCE)


def test_two_models_at_once_give_the_bits_that_each_gives_alone(wide):
    def work(model):
        """These lengths stream, split tiles between blocks, and split them between clusters."""
        return [model.logits(random_ids(n)).tobytes() for _ in range(10) for n in (1, 48, 300)]

    models = [qmill.Model(wide.path, "cuda", context=512) for _ in range(2)]
    alone = work(models[0])
    with ThreadPoolExecutor(2) as pool:
        assert all(together == alone for together in pool.map(work, models))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return WideModel(tmp_path_factory.mktemp("deep") / "deep.gguf", ALL_LAYERS_OF_1B)


@pytest.mark.parametrize(("tokens", "chunk"), [(512, 512), (64, 1)])
def test_errors_stay_small_through_sixteen_layers(deep, check, tokens, chunk):
    ids = random_ids(tokens)
    check(qmill.Model(deep.path, "cuda", chunk=chunk).logits(ids), deep.logits(ids), 0.02)


def test_a_model_too_big_for_the_gpu_is_refused_and_the_gpu_stays_usable(wide):
    """Takes all of the GPU's memory for a moment, so no other GPU test can run beside it."""
    free, _ = torch.cuda.mem_get_info()
    hoard = torch.empty(free - wide.path.stat().st_size // 2, dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(qmill.OutOfMemoryError, match="cuda:0"):
            qmill.Model(wide.path, "cuda")
    finally:
        del hoard
        torch.cuda.empty_cache()
    assert np.isfinite(qmill.Model(wide.path, "cuda").logits([1, 2])).all()
