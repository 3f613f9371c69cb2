"""Attention in plain PyTorch, in the precision of its inputs."""

import torch


def normal(*shape, dtype=torch.float16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def plain_attention(q, k, v, causal=False, **options):
    group = q.shape[2] // k.shape[2]
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * options.get("scale", q.shape[3] ** -0.5)
    keys = torch.arange(k.shape[1], device=q.device)
    offsets = keys - torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None]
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
        sinks = options["sink_logits"].to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : k.shape[1]], v)
