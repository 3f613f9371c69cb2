"""Attention in plain PyTorch, in the precision of its inputs."""

import torch


def normal(*shape, dtype=torch.float16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def plain_attention(q, k, v, causal=False, **options):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    options.setdefault("scale", q.shape[3] ** -0.5)
    weights = plain_weights(torch.einsum("bqhd,bkhd->bhqk", q, k), causal, **options)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def plain_weights(products, causal=False, **options):
    scores = products * options.get("scale", 1)
    keys = torch.arange(scores.shape[3], device=scores.device)
    offsets = keys - torch.arange(len(keys) - scores.shape[2], len(keys)).to(keys)[:, None]
    if cap := options.get("soft_cap"):
        scores = cap * torch.tanh(scores / cap)
    if "alibi_slopes" in options:
        scores += options["alibi_slopes"][:, None, None] * offsets
    scores += options.get("bias", 0)
    seen = (offsets <= 0 if causal else offsets == offsets) & options.get("mask", True)
    if window := options.get("window"):
        seen &= (offsets.abs() < window) | (keys < options.get("sink_tokens", 0))
    scores = scores.masked_fill(~seen, -torch.inf)
    if "sink_logits" in options:
        sinks = options["sink_logits"].to(scores)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    return scores.softmax(-1)[..., : len(keys)]


def rotated(x, angles, amplitude=1.0, adjacent=False):
    """`x` [tokens, heads, dim] turned by `angles` [tokens, pairs], in float64."""
    pairs = angles.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if adjacent
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    y = x.double().cpu()
    z = torch.complex(y[..., first], y[..., second]) * amplitude * torch.exp(1j * angles[:, None])
    y[..., first], y[..., second] = z.real, z.imag
    return y


def frequencies(width):
    return 10000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def indices(values, device):
    return torch.as_tensor(values).to(device, torch.int32)


def slots_of(table, length):
    tokens = torch.arange(length, device=table.device)
    return (table[tokens // 64] * 64 + tokens % 64).int()
