"""The signatures, options and flags that the last release's user docs show still exist."""

import inspect
import operator
import re
import shlex

import gguf
import numpy as np
import pytest
import torch

import qmill
import qmill.diffusers
import qmill.torch
import qmill.transformers
from qmill._cli.parser import parse
from test_examples import ROOT

# Each has the parameters that the docs show. One whose default they do not state has `...`.
SIGNATURES = """
Model(path, device="auto", quant=None, lora=None, kv_type="f16", context=None, chunk=2048)
Model.generate(self, prompt, max_tokens=None, temperature=0.8)
Model.logits(self, ids)
Weight.from_gguf(blocks, format, device="auto")
Weight.from_gptq(qweight, qzeros, scales, g_idx=None, bits=4, group_size=128, version=1,
    device="auto")
Weight.from_awq(qweight, qzeros, scales, group_size=128, device="auto")
Weight.quantize(matrix, format, device="auto")
Weight.to_gguf(self)
Weight.to_tensors(self)
Weight.to_numpy(self)
matmul(x, w, *, bias=None, out_dtype=None, norm_weight=..., norm_eps=..., lora=...,
    activation=..., out=..., accumulate=..., path=...)
describe_matmul(x, w, *, path=...)
quantize_activations(x, *, norm_weight=...)
batched_matmul(x, w, *, inner_weights=...)
route(logits, top_k, *, score="softmax", renormalize=True)
expert_matmul(x, w, ids, *, out_dtype=None, path="auto")
describe_expert_matmul(x, w, ids, *, path=...)
expert_feed_forward(x, gate_up, down, weights, ids, *, activation="silu", out_dtype=None)
gather_rows(w, ids, *, out_dtype=None)
rms_norm(x, weight, eps=1e-5, *, out=None, accumulate=False)
attention(q, k, v, causal=..., *, query_lengths=..., key_lengths=..., query_starts=...,
    key_starts=..., return_lse=..., out_dtype=...)
describe_attention()
t5_buckets(buckets, max_distance)
BlockSparsity(block_size, local_blocks=1, vertical_stride=1, per_head=False)
KvCache(pages, kv_heads, head_dim, kv_type=..., *, value_type=..., fixed_scales=...)
KvCache.self_attention(self, qkv, page_table, lengths, row_starts=..., *, query_norm=...,
    key_norm=..., norm_eps=..., rope=..., positions=..., query_factors=..., settled=...)
KvCache.attention(self, q, page_table, lengths, causal=..., *, query_starts=...)
KvCache.write(self, slots, keys, values)
KvCache.read(self, slots, dtype="float32")
KvCache.move(self, sources, targets, *, rope=..., shifts=...)
prepare_qkv(qkv, out, kv_heads, lengths, row_starts=None, *, query_norm=..., key_norm=...,
    norm_eps=..., rope=..., positions=..., query_factors=..., bias=..., frequencies=...,
    rope_table=..., cache=..., page_table=..., caches_unrotated=..., out_scale=...)
Rope(width, base=10000, scaling=None, *, length=0, pair_factors=..., pairing="halves",
    sections=..., hadamard=..., device=...)
Rope.__call__(self, x, positions)
softmax(x, causal=False, *, query_lengths=..., key_lengths=..., out=...)
convert(x, out, *, scale=..., bias=..., gain=..., rows=...)
scatter_heads(x, out, *, own=..., rank=...)
gather_heads(x, out, *, own=..., rank=...)
join_sequences(x, out, rows)
cut_sequences(x, out, rows)
piece_rows(lengths, ranks)
rg_lru(x, decay_param, gate_x, gate_a, state, *, y=..., y_bias=..., gate_x_bias=...,
    gate_a_bias=..., gates=..., gates_bias=..., gate_block=..., resume=..., lengths=..., ends=...,
    slots=...)
causal_conv(x, weight, state, bias=..., *, resume=..., lengths=..., ends=..., slots=...)
torch.scaled_dot_product_attention(query, key, value, attn_mask=None, dropout_p=0,
    is_causal=False, *, scale=None, enable_gqa=False)
torch.ColumnParallelLinear(blocks, format, *, device=..., multiple_of=..., gather_output=...,
    group=...)
torch.RowParallelLinear(blocks, format, *, device=..., multiple_of=..., group=...)
torch.ulysses_attention(q, k, v, causal=False, *, scale=None, lengths=None, group=...)
transformers.from_gguf(path, device="auto", dtype=None)
transformers.use_rg_lru(model)
diffusers.convert(model, *, attention=True)
"""

FORMATS = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
    IQ3_XXS IQ3_S IQ2_XXS IQ2_XS IQ2_S IQ1_S IQ1_M"""

# A flag with a value, the setting that it gives, that setting's value, and its default.
LOADING = [
    ("--device cuda:1", "load.device", "cuda:1", "auto"),
    ("--quant Q5_1", "load.quant", "Q5_1", None),
    ("--lora adapter", "load.lora", "adapter", None),
    *((f"--kv-type {t}", "load.kv_type", t, "f16") for t in ("bf16", "int8", "fp8", "nvfp4")),
    ("-t 3", "load.threads", 3, None),
    ("--threads 3", "load.threads", 3, None),
    ("--chunk 9", "load.chunk", 9, 2048),
]
GENERATION = [
    ("-n 5", "n_predict", 5, -1),
    ("--context-shift", "context_shift", True, False),
    ("--keep 7", "keep", 7, 4),
    ("-c 99", "load.context", 99, None),
    ("--temp 0", "sampling.temperature", 0, 0.8),
    ("--top-k 0", "sampling.top_k", 0, 40),
    ("--top-p 1", "sampling.top_p", 1, 0.95),
    ("--min-p 0", "sampling.min_p", 0, 0.05),
    ("-s 7", "sampling.seed", 7, None),
]
FLAGS = {
    "run -p Hi": [*LOADING, *GENERATION, ("--raw", "raw", True, False)],
    "chat": [*LOADING, *GENERATION, ("-sys Hi", "system_prompt", "Hi", None)],
    "bench": [
        *LOADING,
        ("-p 0,8", "n_prompt", [0, 8], [512, 2048]),
        ("-n 0,8", "n_gen", [0, 8], [128]),
        ("-d 0,8", "n_depth", [0, 8], [0]),
        ("--parallel 1,8", "parallel", [1, 8], [1]),
        ("-r 2", "repetitions", 2, 5),
        ("-o json", "output", "json", "md"),
    ],
    "perplexity -f text": [
        *LOADING,
        ("-c 64", "load.context", 64, 512),
        ("--chunks 2", "chunks", 2, None),
    ],
    "inspect": [],
}


@pytest.mark.parametrize(
    ("name", "shown"),
    [pytest.param(*call, id=call[0]) for call in re.findall(r"(\S+)\(([^)]*)\)", SIGNATURES)],
)
def test_a_signature_keeps_its_parameters_and_their_defaults(name, shown):
    today = inspect.signature(operator.attrgetter(name)(qmill)).parameters
    before = inspect.signature(eval(f"lambda {' '.join(shown.split())}: None")).parameters
    for place, old in enumerate(before.values()):
        new = today[old.name]
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (new.kind, list(today).index(old.name)) == (old.kind, place)
        if old.default is ...:
            assert new.default is not new.empty
        elif old.default is not old.empty:
            assert new.default == old.default
    added = [new for new in today.values() if new.name not in before]
    assert all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
    )


def test_generate_takes_its_options_with_their_defaults(tiny):
    model = qmill.Model(tiny, "cpu", context=64)
    assert (model.device, model.context) == ("cpu", 64)
    stated = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "raw": False}
    stated |= {"context_shift": False, "keep": 4}
    answer = "".join(model.generate("Hi", 16, seed=1))
    assert (
        "".join(model.generate([{"role": "user", "content": "Hi"}], 16, 0.8, seed=1, **stated))
        == answer
    )
    assert issubclass(qmill.OutOfMemoryError, RuntimeError)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 2, "sink_tokens": 1},
        {"block_sparsity": qmill.BlockSparsity(2, vertical_stride=4)},
        {"mask": torch.eye(6, dtype=torch.bool)},
        {"scale": 2},
        {"soft_cap": 0.5},
        {"alibi_slopes": torch.ones(2)},
        {"relative_bias": torch.arange(10.0).view(2, 5)},
        {"bias": torch.eye(6)},
        {"sink_logits": torch.ones(2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_attention_follows_each_rule(options):
    q, k, v = torch.randn(3, 1, 6, 2, 8, generator=torch.Generator().manual_seed(0))
    plain = qmill.attention(q, k, v, True, path="auto")
    assert not torch.allclose(qmill.attention(q, k, v, True, **options), plain)


@pytest.mark.parametrize("format", FORMATS.split())
def test_a_format_keeps_its_name(format):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    weight = qmill.Weight.from_gguf(np.zeros((2, 256 // values * size), np.uint8), format, "cpu")
    assert (weight.shape, weight.format, weight.device) == ((2, 256), format, "cpu")


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_their_defaults(command):
    def parsed(flags):
        return parse(shlex.split(f"{command} {flags}"))

    for naming in ("", "-m", "-hf"):
        assert parsed(f"{naming} org/repo:Q8_0").model == "org/repo:Q8_0"
    for flag, setting, value, default in FLAGS[command]:
        read = operator.attrgetter(setting)
        assert (read(parsed(f"m.gguf {flag}")), read(parsed("m.gguf"))) == (value, default), flag


@pytest.mark.parametrize(
    ("file", "pattern", "names"),
    [
        ("Makefile", r"^([\w-]+):", "run test gpu-test sanitize dist lint format"),
        ("Makefile", r"^(\w+) \?=", "PROMPT MODEL FILTER CUDA_ARCHS"),
        ("CMakePresets.json", r'"name": "(\w+)"', "release"),
        (
            "CMakeLists.txt",
            r"^(?:set|option)\(QMILL_(\w+)",
            "CUDA_ARCHS BUILD_TESTS BUILD_PYTHON WERROR",
        ),
    ],
)
def test_the_build_keeps_its_targets_and_options(file, pattern, names):
    assert set(names.split()) <= set(re.findall(pattern, (ROOT / file).read_text(), re.M))
