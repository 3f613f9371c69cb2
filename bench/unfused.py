"""Times the steps around attention that only move data, on bf16 inputs of 134 MB."""

from collections.abc import Callable

import torch
from harness import Report, argument_parser, check, time_calls

import qmill

BATCH, TOKENS, HEADS, HEAD_DIM = 8, 2048, 32, 128
COPIES = 3

Step = tuple[Callable[[], torch.Tensor], torch.Tensor]
"""A call that returns what it wrote, and what that should be."""


def softmax(x: torch.Tensor, keys: int) -> Step:
    scores = x.view(1, HEADS, -1, keys)
    return lambda: qmill.softmax(scores), scores.softmax(-1)


def transpose(x: torch.Tensor) -> Step:
    out = torch.empty_like(x).view(BATCH, HEADS, TOKENS, HEAD_DIM).transpose(1, 2)
    return lambda: qmill.convert(x, out), x


def pad_with_bias(x: torch.Tensor) -> Step:
    rows = torch.arange(BATCH * TOKENS, dtype=torch.int32, device="cuda").view(BATCH, TOKENS)
    bias = x[0, 0].clone()
    out = torch.empty_like(x).view(BATCH, HEADS, TOKENS, HEAD_DIM).transpose(1, 2)
    return lambda: qmill.convert(x.flatten(0, 1), out, bias=bias, rows=rows), x + bias


def to_fp8(x: torch.Tensor) -> Step:
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scale = torch.tensor([2.0], device="cuda")
    return lambda: qmill.convert(x, out, scale=scale), (2 * x).to(out.dtype)


def scatter_heads(x: torch.Tensor) -> Step:
    ranks = 4
    heads = x.flatten(0, 1)
    slabs = heads.unflatten(1, (ranks, -1)).transpose(0, 1).contiguous()
    out = torch.empty_like(slabs)
    return lambda: qmill.scatter_heads(heads, out), slabs


def join_sequences(x: torch.Tensor) -> Step:
    rows = torch.arange(BATCH * TOKENS, dtype=torch.int32, device="cuda").view(TOKENS, BATCH)
    rows = rows.T.contiguous()
    joined = x.transpose(0, 1).flatten(0, 1)
    out = torch.empty_like(joined)
    return lambda: qmill.join_sequences(x, out, rows), joined


def rotate(x: torch.Tensor) -> Step:
    heads = x.flatten(0, 1)
    positions = torch.arange(len(heads), dtype=torch.int32, device="cuda")
    rope = qmill.Rope(HEAD_DIM, device="cuda")
    turned = rope(heads, positions)
    back = -positions
    return lambda: rope(turned, back), heads


def prepare_qkv(x: torch.Tensor) -> Step:
    qkv, out = x.flatten(0, 1), torch.empty_like(x).flatten(0, 1)
    starts = torch.arange(BATCH + 1, dtype=torch.int32, device="cuda") * TOKENS
    lengths = starts.diff()
    positions = torch.arange(TOKENS, dtype=torch.int32, device="cuda").repeat(BATCH)
    rope = qmill.Rope(HEAD_DIM, device="cuda")
    kv_heads = HEADS // 4
    expected = torch.cat([rope(qkv[:, :-kv_heads], positions), qkv[:, -kv_heads:]], 1)
    return lambda: qmill.prepare_qkv(qkv, out, kv_heads, lengths, starts, rope=rope), expected


STEPS: dict[str, Callable[[torch.Tensor], Step]] = {
    "softmax of 512": lambda x: softmax(x, 512),
    "softmax of 4096": lambda x: softmax(x, 4096),
    "transpose": transpose,
    "pad, add a bias and transpose": pad_with_bias,
    "scale to FP8": to_fp8,
    "scatter heads": scatter_heads,
    "join sequences": join_sequences,
    "RoPE": rotate,
    "prepare QKV": prepare_qkv,
}


def main() -> None:
    report = Report(argument_parser(__doc__).parse_args().json)
    shape = (BATCH, TOKENS, HEADS, HEAD_DIM)
    copies = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(COPIES)]
    for name, prepare in STEPS.items():
        calls, references = zip(*map(prepare, copies), strict=True)
        out = calls[0]()
        check(name, out, references[0], 0.01)
        timing = time_calls(calls)
        rate = (copies[0].nbytes + out.nbytes) / timing.median / 1e6
        report.add({"step": name, "us": timing.median, "spread": timing.spread, "TB/s": rate})


if __name__ == "__main__":
    main()
