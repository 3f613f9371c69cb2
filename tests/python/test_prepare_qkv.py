"""`qmill.prepare_qkv` against transformers, PyTorch and `self_attention`."""

import pytest
import torch

import qmill
from support.attention import frequencies, indices, normal, rotated, slots_of

HEADS, KV_HEADS, DIM = 4, 2, 64
TURNED = HEADS + KV_HEADS


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rows(tokens, device, dtype=torch.float32):
    return normal(tokens, TURNED + KV_HEADS, DIM, dtype=dtype, device=device)


def assert_close(ours, expected):
    torch.testing.assert_close(ours.cpu().double(), expected.cpu().double(), rtol=0, atol=2e-5)


def test_it_equals_the_steps_of_qwen3_with_that_models_table(device):
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    config = qwen3.Qwen3Config(head_dim=DIM, rope_parameters=scaling)
    qkv, bias, norm = rows(9, "cpu"), rows(1, "cpu")[0], qwen3.Qwen3RMSNorm(DIM)
    norm.weight = torch.nn.Parameter(1 + torch.randn(DIM) / 5, requires_grad=False)
    cos, sin = qwen3.Qwen3RotaryEmbedding(config)(qkv, torch.arange(30)[None])
    q, k, v = (qkv + bias)[None].split([HEADS, KV_HEADS, KV_HEADS], 2)
    q, k = qwen3.apply_rotary_pos_emb(norm(q), norm(k), cos[:, 21:], sin[:, 21:], unsqueeze_dim=2)

    qkv, weight = qkv.to(device), norm.weight.to(device)
    out = qmill.prepare_qkv(
        qkv,
        qkv,
        KV_HEADS,
        indices([30], device),
        indices([0, 9], device),
        bias=bias.to(device),
        query_norm=weight,
        key_norm=weight,
        value_norm=weight,
        rope=qmill.Rope(DIM, device=device),
        rope_table=torch.stack([cos, sin], -1)[:, :, : DIM // 2].to(device),
    )
    assert out is qkv
    assert_close(out, torch.cat([q, k, norm(v)], 2)[0])


def test_dynamic_scaling_follows_each_sequences_length(device):
    lengths, scaling = [100, 5000, 20000], {"rope_type": "dynamic", "factor": 2}
    scaling["original_max_position_embeddings"] = 2048
    stretch = (2 * torch.tensor(lengths) / 2048 - 1).clamp(min=1).double()
    own = (frequencies(DIM) * stretch[:, None] ** (-torch.arange(0, DIM, 2) / (DIM - 2))).float()
    qkv, positions = rows(3, device), indices([7] * 3, device)
    out = qmill.prepare_qkv(
        qkv,
        torch.empty_like(qkv[:, :HEADS]),
        KV_HEADS,
        indices(lengths, device),
        rope=qmill.Rope(DIM, device=device),
        positions=positions,
        frequencies=own.to(device),
    )
    for row, length in enumerate(lengths):
        rope = qmill.Rope(DIM, scaling=scaling, length=length, device=device)
        assert_close(out[row], rope(qkv[:, :HEADS], positions)[row])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_byte_output_is_scaled_and_saturates(device, dtype):
    qkv, scale = rows(5, device, torch.bfloat16), torch.tensor([256.0], device=device)
    out = torch.empty_like(qkv, dtype=dtype)
    qmill.prepare_qkv(qkv, out, KV_HEADS, indices([1] * 5, device), out_scale=scale)
    scaled = qkv.float() * 256
    expected = scaled.round().clamp(-128, 127) if dtype == torch.int8 else scaled.clamp(-448, 448)
    assert torch.equal(out.float(), expected.to(dtype).float())


@pytest.mark.parametrize("kv_type", ["bf16", "int8", "nvfp4"])
def test_with_attention_over_the_cache_it_equals_self_attention(device, kv_type):
    fused, apart = (qmill.KvCache(3, KV_HEADS, DIM, kv_type, device=device) for _ in range(2))
    table, lengths, starts = (indices(x, device) for x in ([[2, 0], [1, -1]], [70, 5], [0, 70, 75]))
    qkv = rows(75, device, torch.bfloat16)
    rope = qmill.Rope(DIM, hadamard=kv_type == "nvfp4", device=device)
    expected = fused.self_attention(qkv.flatten(1), table, lengths, starts, rope=rope)
    q = qkv[:, :HEADS]
    qmill.prepare_qkv(qkv, q, KV_HEADS, lengths, starts, rope=rope, cache=apart, page_table=table)
    slots = slots_of(table[0], 70)
    torch.testing.assert_close(apart.read(slots), fused.read(slots), rtol=0, atol=0)
    ours = apart.attention(q, table, lengths, True, query_starts=starts).flatten(1).float()
    assert ((ours - expected).norm(dim=1) <= 2**-7 * ours.norm(dim=1)).all()  # q is rounded.


def test_the_cache_can_keep_keys_unrotated(device):
    cache, table = qmill.KvCache(1, KV_HEADS, DIM, device=device), indices([[0]], device)
    qkv = rows(9, device, torch.float16)
    out = qmill.prepare_qkv(
        qkv,
        torch.empty_like(qkv, dtype=torch.float32),
        KV_HEADS,
        indices([9], device),
        indices([0, 9], device),
        rope=qmill.Rope(DIM, device=device),
        cache=cache,
        page_table=table,
        caches_unrotated=True,
    )
    assert torch.equal(torch.cat(cache.read(slots_of(table[0], 9), "float16"), 1), qkv[:, HEADS:])
    assert_close(
        out[:, :TURNED], rotated(qkv[:, :TURNED], torch.arange(9)[:, None] * frequencies(DIM))
    )
