"""The vLLM plugin's shards, computed rank by rank, against the whole layer. vLLM is not needed."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from qmill.vllm._shards import GatedLinear, Rank, Shards
from support.blocks import FORMATS, decode, random_blocks, random_matrix, row_error
from support.gguf_files import finish, llama_writer

HIDDEN, HEAD_DIM, VOCAB, TOKENS, AT = 256, 64, 150, 5, "blk.0."
# A GPU rounds the weights to fp16. Activations of -1, 0 and 1 are exact in 8 bits and in 16.
TOLERANCE = 4 * 2.0**-11


class File:
    """One layer of a Llama with random blocks. `values` has the `gguf` package's reading of it."""

    def __init__(self, path, device, rng, heads=4, kv_heads=2, width=256, experts=0):
        config = transformers.LlamaConfig(
            hidden_size=HIDDEN,
            intermediate_size=width,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=HEAD_DIM,
        )
        self.path, self.device, self.rng, self.values = path, device, rng, {}
        self.writer = llama_writer(path, config, 1e4)
        if experts:
            self.writer.add_expert_count(experts)
            self.writer.add_expert_used_count(2)
        self.add("token_embd", rng.choice(FORMATS), VOCAB, HIDDEN)

    def add(self, stem, format, *shape, bias=False, scale=False, draw=random_blocks):
        blocks = draw(self.rng, format, np.prod(shape[:-1]), shape[-1]).reshape(*shape[:-1], -1)
        self.writer.add_tensor(
            f"{stem}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[format]
        )
        weight = decode(blocks, format).astype(np.float64)
        if scale:
            scales = self.rng.uniform(0.5, 2, shape[:-2] or 1).astype(np.float32)
            self.writer.add_tensor(f"{stem}.scale", scales)
            weight *= scales.reshape(*shape[:-2], 1, 1)
        offsets = (bias * weight.std() * self.rng.normal(0, 9, shape[-2])).astype(np.float32)
        if bias:
            self.writer.add_tensor(f"{stem}.bias", offsets)
        self.values[stem] = weight, offsets

    def add_any(self, stem, formats, *shape, bias):
        format = self.rng.choice(formats)
        self.add(stem, format, *shape, bias=bias, scale=format == "NVFP4")

    def product(self, stem, x):
        weight, bias = self.values[stem]
        return x @ weight.T + bias

    def ranks(self, total):
        """Each rank reads the file for itself."""
        if self.writer:
            finish(self.writer)
            self.writer = None
        device = "cuda:0" if self.device == "cuda" else "cpu"
        return [(Shards(self.path, device), Rank(number, total)) for number in range(total)]

    def inputs(self, cols):
        return self.rng.integers(-1, 2, (TOKENS, cols)).astype(np.float32)

    def run(self, module, *arrays):
        return module(*(torch.from_numpy(a).to(self.device) for a in arrays)).cpu().numpy()


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def some_formats(rng):
    """So few that neighbouring matrices often have the same one, and often do not."""
    return rng.choice([*FORMATS, "NVFP4", "NVFP4"], 2)


def silu(x):
    return x / 2 * (1 + np.tanh(x / 2))


def test_each_rank_gets_its_heads_in_transformers_order(tmp_path, device, rng):
    kv_heads, formats = int(rng.choice([1, 2, 4, 8])), some_formats(rng)
    file = File(tmp_path / "m.gguf", device, rng, heads=8, kv_heads=kv_heads)
    bias = rng.random() < 0.5
    for letter, heads in zip("qkv", (8, kv_heads, kv_heads), strict=True):
        file.add_any(f"{AT}attn_{letter}", formats, heads * HEAD_DIM, HIDDEN, bias=bias)
    x = file.inputs(HIDDEN)
    q, k, v = (file.product(f"{AT}attn_{c}", x).reshape(TOKENS, -1, HEAD_DIM) for c in "qkv")
    q, k = (np.concatenate([y[..., 0::2], y[..., 1::2]], -1) for y in (q, k))
    for total in (1, 2, 4):
        for shards, rank in file.ranks(total):
            queries = np.split(np.arange(8), total)[rank.number]
            needed = np.unique(queries // (8 // kv_heads))  # The KV heads that those attend to.
            parts = [y.reshape(TOKENS, -1) for y in (q[:, queries], k[:, needed], v[:, needed])]
            ends = np.cumsum([part.shape[1] for part in parts])[:-1]
            found = np.split(file.run(shards.qkv(AT, rank), x), ends, 1)
            assert np.max([*map(row_error, found, parts)]) < TOLERANCE, (formats, rank)


def test_the_ranks_gates_join_to_the_whole(tmp_path, device, rng):
    width, formats, bias = 4 * int(rng.integers(30, 90)), some_formats(rng), rng.random() < 0.5
    file = File(tmp_path / "m.gguf", device, rng, width=width)
    for name in ("gate", "up"):
        file.add_any(f"{AT}ffn_{name}", formats, width, HIDDEN, bias=bias)
    x = file.inputs(HIDDEN)
    expected = silu(file.product(f"{AT}ffn_gate", x)) * file.product(f"{AT}ffn_up", x)
    for total in (1, 2, 4):
        parts = []
        for shards, rank in file.ranks(total):
            shard = shards.gate_up(AT, rank, "silu")
            y = file.run(shard, x)
            if not isinstance(shard, GatedLinear):
                gate, up = np.split(y, 2, 1)
                y = silu(gate) * up
            parts.append(y)
        assert row_error(np.hstack(parts), expected) < 2 * TOLERANCE, (formats, total)


@pytest.mark.parametrize("format", FORMATS)
def test_the_ranks_columns_sum_to_the_whole(tmp_path, device, format):
    """With one block or three, the shares of 2 and of 4 ranks end inside blocks."""
    rng = np.random.default_rng(FORMATS.index(format))
    block = max(32, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0])
    for blocks in (1, 3, 4):
        cols, stem = blocks * block, f"{AT}ffn_down"
        file = File(tmp_path / f"{blocks}.gguf", device, rng, width=cols)
        file.add_any(stem, [format], HIDDEN, cols, bias=True)
        x = file.inputs(cols)
        for total in (2, 4):
            parts = [
                file.run(shards.columns(stem, cols, rank), own.copy())
                for (shards, rank), own in zip(
                    file.ranks(total), np.split(x, total, 1), strict=True
                )
            ]
            assert row_error(sum(parts), file.product(stem, x)) < TOLERANCE, (blocks, total)


def test_the_ranks_vocabularies_join_to_the_whole(tmp_path, device, rng):
    file = File(tmp_path / "m.gguf", device, rng)
    x, (table, _) = file.inputs(HIDDEN), file.values["token_embd"]
    for total, each in ((2, 96), (4, 48)):  # vLLM pads the vocabulary to a multiple of 64.
        logits, rows = [], []
        for shards, rank in file.ranks(total):
            own = slice(rank.number * each, min(VOCAB, (rank.number + 1) * each))
            shard = shards.vocabulary("token_embd", own, each, torch.float32)
            logits.append(file.run(shard, x))
            rows.append(file.run(shard.lookup, np.arange(each)))
        padded = np.pad(table, ((0, total * each - VOCAB), (0, 0)))
        np.testing.assert_array_equal(np.vstack(rows), padded)
        assert row_error(np.hstack(logits), x @ padded.T) < TOLERANCE


@pytest.mark.parametrize(
    ("format", "width", "whole"),
    [
        ("Q4_K", 1024, False),
        ("Q4_K", 512, False),  # Two ranks can share its width, and four cannot.
        ("Q6_K", 768, False),
        ("Q8_0", 128, True),
        ("NVFP4", 128, False),
    ],
)
def test_the_ranks_experts_sum_to_the_whole(tmp_path, device, format, width, whole):
    rng, count = np.random.default_rng(width), 6
    file = File(tmp_path / "m.gguf", device, rng, width=width, experts=count)
    stems = [f"{AT}ffn_{name}_exps" for name in ("gate", "up", "down")]
    options = {"scale": True} if format == "NVFP4" else {"draw": random_matrix}
    for stem, shape in zip(stems, [(width, HIDDEN), (width, HIDDEN), (HIDDEN, width)], strict=True):
        file.add(stem, format, count, *shape, **options)
    x, weights = file.inputs(HIDDEN), rng.random((TOKENS, 2), np.float32)
    ids = np.stack([rng.permutation(count)[:2] for _ in x]).astype(np.int32)
    gate, up, down = (file.values[stem][0][ids] for stem in stems)
    inner = silu(np.einsum("tufk,tk->tuf", gate, x)) * np.einsum("tufk,tk->tuf", up, x)
    expected = np.einsum("tu,tukf,tuf->tk", weights, down, inner)
    for total in (1, 2, 4):
        experts = [shards.experts(AT, rank, whole) for shards, rank in file.ranks(total)]
        assert sum(own.down.numel() for own in experts) == count * HIDDEN * width
        found = sum(file.run(own, x, ids, weights) for own in experts)
        # The gated product is rounded to 8 bits. With its long tails that costs it 1%.
        assert row_error(found, expected) < 2 * 0.01, total


def test_experts_whose_gate_and_up_differ_in_format_are_refused(tmp_path):
    file = File(tmp_path / "m.gguf", "cpu", np.random.default_rng(0), experts=2)
    for name, format in (("gate", "Q4_K"), ("up", "Q6_K"), ("down", "Q4_K")):
        file.add(f"{AT}ffn_{name}_exps", format, 2, 256, 256)
    [(shards, rank)] = file.ranks(1)
    with pytest.raises(ValueError, match="must have one type"):
        shards.experts(AT, rank, whole=False)


@pytest.mark.parametrize("stem", [f"{AT}ffn_unheard_of", "blk.1.ffn_up", "unheard_of"])
def test_a_tensor_that_no_stage_uses_is_refused(tmp_path, stem):
    file = File(tmp_path / "m.gguf", "cpu", np.random.default_rng(0))
    file.add(stem, "F32", 4, 4)
    [(shards, _)] = file.ranks(1)
    with pytest.raises(ValueError, match=f"{stem}.weight, which the model does not use"):
        shards.check_all_used({AT})
