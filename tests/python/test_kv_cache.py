"""`qmill.KvCache` against PyTorch's own conversions and attention."""

import pytest
import torch

import qmill
from support.attention import indices, normal, plain_attention, slots_of

KV_TYPES = ["f16", "bf16", "int8", "fp8", "nvfp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def stored(x, kv_type, scale=None):
    """`x` as a cache gives it back, by the definition of its type."""
    if kv_type in ("f16", "bf16"):
        return x.to(torch.float16 if kv_type == "f16" else torch.bfloat16).float()
    scale = (
        scale
        or x.abs().amax(-1, keepdim=True) / {"int8": 127, "fp8": 448, "nvfp4": 448 * 6}[kv_type]
    )
    if kv_type == "int8":
        return (x / scale).round().clamp(-128, 127) * scale
    if kv_type == "fp8":
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    largest = x.unflatten(-1, (-1, 16)).abs().amax(-1).repeat_interleave(16, -1)
    unit = (largest / (6 * scale)).clamp(max=448).to(torch.float8_e4m3fn).float() * scale
    return x.sign() * E2M1[((x / unit).abs()[..., None] - E2M1).abs().argmin(-1)] * unit


def filled(kv_type, device, head_dim=64):
    """A cache of four pages with every slot in use, and all its slots."""
    cache = qmill.KvCache(4, 2, head_dim, kv_type, device=device)
    every = indices(range(256), device)
    cache.write(every, *(normal(256, 2, head_dim, device=device) for _ in "kv"))
    return cache, every


def assert_attends(out, q, k, v, **options):
    """A GPU rounds the keys, values and weights of a quantized cache to bf16. It also rounds each
    key's scale, which moves a weight by that rounding times its score."""
    q = q.float()
    expected = plain_attention(q[None], k[None], v[None], **options)[0]
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    score = torch.einsum("qhd,khd->qhk", q, keys).amax(-1).abs() * q.shape[2] ** -0.5
    assert ((out - expected).norm(dim=-1) <= (3 + score) * 2**-8 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("kv_type", "scale"),
    [*((name, None) for name in KV_TYPES), ("int8", 0.02), ("fp8", 0.005), ("nvfp4", 0.001)],
)
def test_written_tokens_are_rounded_as_their_type_defines(device, kv_type, scale):
    cache = qmill.KvCache(3, 2, 80, kv_type, fixed_scales=scale and (scale, scale), device=device)
    head_major = normal(2, 2, 100, 80, dtype=torch.float32)
    keys, values = head_major.transpose(1, 2)
    slots = indices(torch.randperm(192)[:100], device)
    cache.write(slots, *head_major.to(device).transpose(1, 2))
    for ours, given in zip(cache.read(slots), (keys, values), strict=True):
        assert torch.equal(ours.cpu(), stored(given, kv_type, scale))


def test_slots_that_the_cache_lacks_are_skipped_and_read_as_zeros(device):
    cache, every = filled("int8", device)
    before = cache.read(every)
    wild = indices([-1, 256, 2**31 - 1], device)
    cache.write(wild, *(normal(3, 2, 64, device=device) for _ in "kv"))
    assert all(map(torch.equal, cache.read(every), before))
    assert not any(x.any() for x in cache.read(wild))


@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_compaction_moves_each_heads_own_tokens_bit_for_bit(device, kv_type):
    cache, every = filled(kv_type, device, head_dim=72)
    before = cache.read(every)
    kept = indices(
        torch.stack([torch.randperm(256)[:100].sort().values for _ in range(2)], 1), device
    )
    cache.move(kept, every[:100])
    for now, then in zip(cache.read(every), before, strict=True):
        assert torch.equal(now[:100], then.gather(0, kept.long()[..., None].expand(-1, -1, 72)))
        assert torch.equal(now[100:], then[100:])


@pytest.mark.parametrize("kv_type", ["f16", "int8"])
def test_a_shift_gives_the_keys_of_the_new_positions(device, kv_type):
    rope = qmill.Rope(64, scaling={"attention_factor": 1.5}, device=device)
    cache, every = filled(kv_type, device)
    keys, values = (normal(256, 2, 64, dtype=torch.float32, device=device) for _ in "kv")
    cache.write(every, rope(keys, every), values)
    values_before = cache.read(every)[1]
    cache.move(every[100:], every[4:160], rope=rope, shifts=indices([-96] * 156, device))
    now = cache.read(every[4:160])
    expected = rope(keys[100:], every[4:160])
    assert (now[0] - expected).norm() <= {"f16": 2**-11, "int8": 0.01}[kv_type] * expected.norm()
    assert torch.equal(now[1], values_before[100:])


@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize("counts", [(1, 1), (5, 5), (40, 40), (1, 70), (16, 3)])
def test_attention_reads_the_cache_in_place(device, kv_type, counts):
    cache, _ = filled(kv_type, device, head_dim=72)
    table, lengths = indices([[3, 0, -1], [2, 1, -1]], device), [100, 77]
    q = normal(
        sum(counts),
        4,
        72,
        dtype=torch.float16 if kv_type == "f16" else torch.bfloat16,
        device=device,
    )
    if counts[0] == counts[1]:
        out = cache.attention(q.unflatten(0, (2, -1)), table, indices(lengths, device)).flatten(
            0, 1
        )
    else:
        starts = indices([0, counts[0], sum(counts)], device)
        out = cache.attention(q, table, indices(lengths, device), query_starts=starts)
    for s, (ours, queries) in enumerate(zip(out.split(counts), q.split(counts), strict=True)):
        k, v = cache.read(slots_of(table[s], lengths[s]))
        assert_attends(ours, queries, k, v)


@pytest.mark.parametrize("kv_type", ["int8", "fp8", "nvfp4"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e8])
def test_decoding_follows_scales_beyond_the_range_of_float16(device, kv_type, size):
    """Values grow with their age, and those that the window hides are far larger than any other."""
    tokens, window = 5000, 4500
    cache = qmill.KvCache(80, 1, 128, kv_type, device=device)
    slots, table = indices(range(tokens), device), indices([range(80)], device)
    sizes = torch.logspace(5, -5, tokens, device=device)
    sizes[:-window] = 1e20
    keys, values = (normal(tokens, 1, 128, dtype=torch.float32, device=device) for _ in "kv")
    cache.write(slots, keys * size, values * sizes[:, None, None] * size)
    q = (normal(1, 1, 4, 128, dtype=torch.float32, device=device) / size).bfloat16()
    out = cache.attention(q, table, indices([tokens], device), True, window=window)
    assert_attends(out[0], q[0], *cache.read(slots), causal=True, window=window)


@pytest.mark.parametrize("kv_type", ["f16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_self_attention_equals_its_steps_taken_apart(device, kv_type, tokens):
    cache, _ = filled(kv_type, device)
    table, length = indices([[2, 0]], device), 70 + tokens
    rope = qmill.Rope(48, sections=(8, 8, 8), device=device)
    floats = {"dtype": torch.float32, "device": device}
    qkv, weight, factors = (
        normal(tokens, 8, 64, **floats),
        normal(64, **floats),
        1 + torch.rand(74).to(device) / 4,
    )
    positions = indices(torch.randint(500, (tokens, 3)), device)
    tree = torch.rand(tokens, length).to(device) > 0.2
    out = cache.self_attention(
        qkv.flatten(1),
        table,
        indices([length], device),
        indices([0, tokens], device) if tokens > 1 else None,
        rope=rope,
        positions=positions,
        key_norm=weight,
        query_factors=factors,
        max_new_tokens=tokens,
        mask=tree,
    )

    q, k, v = qkv.split([4, 2, 2], 1)
    q = rope(q, positions) * factors[torch.arange(70, length).clamp(max=73), None, None]
    k = rope(torch.nn.functional.rms_norm(k, [64], weight, 1e-6), positions)
    keys, values = cache.read(slots_of(table[0], length))
    expected = stored(k.cpu(), kv_type)
    assert ((keys[70:].cpu() - expected).norm(dim=-1) <= 3 * 2**-8 * expected.norm(dim=-1)).all()
    assert torch.equal(values[70:].cpu(), stored(v.cpu(), kv_type))
    assert_attends(out.view(tokens, 4, 64), q, keys, values, causal=True, mask=tree)


@pytest.mark.parametrize("tokens", [1, 6, 20])
def test_keys_serve_as_values_and_another_layer_reads_both(device, tokens):
    cache, _ = filled("f16", device, head_dim=512)
    table, length = indices([[2, 0]], device), 70 + tokens
    batch = (table, indices([length], device), indices([0, tokens], device))
    q, other, k = normal(tokens, 10, 512, dtype=torch.float32, device=device).split([4, 4, 2], 1)
    ones = torch.ones(512, device=device)
    rows = torch.cat([q, k], 1).flatten(1)
    out = cache.self_attention(rows, *batch, row_heads="qk", value_norm=ones)
    borrowed = cache.self_attention(other.flatten(1), *batch, row_heads="q")

    keys, values = cache.read(slots_of(table[0], length))
    assert torch.equal(keys[70:], k.half().float())
    expected = torch.nn.functional.rms_norm(k, [512], eps=1e-6)
    torch.testing.assert_close(values[70:], expected, rtol=2**-10, atol=2**-24)
    assert_attends(out.view(tokens, 4, 512), q, keys, values, causal=True)
    assert_attends(borrowed.view(tokens, 4, 512), other, keys, values, causal=True)


def test_wrong_arguments_are_named():
    cache, every = filled("f16", "cpu")
    table, one = indices([[0]], "cpu"), indices([1], "cpu")
    for call, message in [
        (lambda: qmill.KvCache(1, 1, 64, "q8_0", device="cpu"), "unknown KV cache type q8_0"),
        (lambda: qmill.KvCache(0, 1, 64, device="cpu"), "0 pages"),
        (lambda: qmill.KvCache(1, 1, 513, device="cpu"), "head_dim is 513"),
        (lambda: cache.write(one, normal(1, 2, 32), normal(1, 2, 64)), "keys is f16"),
        (lambda: cache.move(every, every, shifts=every), "shifts and RoPE go together"),
        (lambda: cache.self_attention(normal(1, 100), table, one), r"heads \+ 2 \* 2"),
        (lambda: cache.self_attention(normal(1, 384), table, one, positions=one), "needs RoPE"),
        (lambda: cache.self_attention(normal(1, 384), table, one, max_new_tokens=-1), "is -1"),
        (lambda: cache.self_attention(normal(1, 384), table, one, row_heads="kv"), "is 'kv'"),
        (lambda: cache.attention(normal(1, 1, 2, 64), table + 9, one), "names page 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_type", ["bf16", "nvfp4"])
def test_a_batch_too_large_to_split_walks_all_its_pages(kv_type):
    cache = qmill.KvCache(140, 1, 128, kv_type, device="cuda")
    cache.write(indices(range(8960), "cuda"), *(normal(8960, 1, 128, device="cuda") for _ in "kv"))
    table = indices(torch.randperm(140), "cuda")
    q = normal(150, 1, 2, 128, dtype=torch.bfloat16, device="cuda")
    out = cache.attention(q, table.repeat(150, 1), indices([8000] * 150, "cuda"))
    k, v = cache.read(slots_of(table, 8000))
    assert_attends(out[:, 0], q[:, 0], k, v)


@pytest.mark.parametrize("kv_type", ["bf16", "fp8"])
def test_sequences_that_share_a_prefix_attend_to_all_their_keys(device, kv_type):
    cache = qmill.KvCache(13, 2, 64, kv_type, device=device)
    cache.write(indices(range(832), device), *(normal(832, 2, 64, device=device) for _ in "kv"))
    table = indices([[*range(10), own] for own in (10, 11, 12)], device)
    lengths = indices([641, 700, 660], device)
    prefixes, spared = qmill.find_shared_prefixes(table.cpu(), lengths.cpu())
    assert spared == 2 * 640
    qkv = normal(3, 8, 64, device=device)
    out = cache.self_attention(
        qkv.flatten(1), table, lengths, shared_prefixes=indices(prefixes, device)
    )
    for s, length in enumerate(lengths.tolist()):
        positions = indices(range(length), device)
        keys, values = cache.read(table[s, positions // 64] * 64 + positions % 64)
        assert_attends(out[s].view(1, 4, 64), qkv[s : s + 1, :4], keys, values)
