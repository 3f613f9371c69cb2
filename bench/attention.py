"""Times attention in bf16, beside the kernels of PyTorch's `scaled_dot_product_attention`.

The steps time `self_attention` in one layer of Llama 3 8B, on the batches that a server brings.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from harness import (
    Report,
    Row,
    argument_parser,
    check,
    copies_to_rotate,
    time_in_turn,
    time_sustained,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import qmill

Call = Callable[[], torch.Tensor]
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "CUTLASS": SDPBackend.EFFICIENT_ATTENTION,
}
TOLERANCES = {"int8": 0.03, "fp8": 0.1, "nvfp4": 0.3}
"""For a quantized cache: twice the error that its keys and values bring on average."""


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool = False

    def flops(self) -> float:
        scores = self.batch * self.heads * self.queries * self.keys
        return (2 if self.causal else 4) * scores * self.head_dim

    def inputs(self) -> list[Inputs]:
        def draw(tokens: int, heads: int) -> torch.Tensor:
            shape = (self.batch, tokens, heads, self.head_dim)
            return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

        rows = self.queries * self.heads + 2 * self.keys * self.kv_heads
        return [
            (
                draw(self.queries, self.heads),
                draw(self.keys, self.kv_heads),
                draw(self.keys, self.kv_heads),
            )
            for _ in range(copies_to_rotate(2 * self.batch * rows * self.head_dim))
        ]


CASES = {
    "llm-2k": Case(4, 32, 8, 2048, 2048, 128, causal=True),
    "llm-8k": Case(1, 32, 8, 8192, 8192, 128, causal=True),
    "flux": Case(1, 24, 24, 4608, 4608, 128),
    "sdxl": Case(2, 10, 10, 4096, 4096, 64),
    "heads-256": Case(1, 24, 4, 8192, 8192, 256, causal=True),
    "sd15-40": Case(2, 8, 8, 4096, 4096, 40),
    "sd15-80": Case(2, 8, 8, 1024, 1024, 80),
    "sd15-160": Case(2, 8, 8, 256, 256, 160),
    "sd15-cross": Case(2, 8, 8, 4096, 77, 40),
    "vae-512": Case(1, 1, 1, 4096, 4096, 512),
    "decode-1x1k": Case(1, 32, 8, 1, 1024, 128),
    "decode-1x32k": Case(1, 32, 8, 1, 32768, 128),
    "decode-64x4k": Case(64, 32, 8, 1, 4096, 128),
    "draft-4x32k": Case(1, 32, 8, 4, 32768, 128),
    "draft-16x32k": Case(1, 32, 8, 16, 32768, 128),
}

Step = list[tuple[int, int]]
"""Each sequence's new tokens, and its length with them."""

LAYERS, HEADS, KV_HEADS, HEAD_DIM = 32, 32, 8, 128
PAGE = qmill.KvCache.PAGE_TOKENS
STEPS: dict[str, Step] = {
    "1-at-100": [(1, 100)],
    "4-at-100": [(4, 100)],
    "16-at-100": [(16, 100)],
    "1-at-32k": [(1, 32768)],
    "4-at-32k": [(4, 32768)],
    "16-at-32k": [(16, 32768)],
    "long-and-8-short": [(1, 32768)] + [(1, 100)] * 8,
    "long-and-63-short": [(1, 32768)] + [(1, 100)] * 63,
    "chunk-long-and-8-short": [(512, 512), (1, 32768)] + [(1, 100)] * 8,
    "33-short": [(1, 100)] * 33,
    "33-short-padded-to-64": [(1, 100)] * 33 + [(1, 0)] * 31,
    "8-near-11k": [(1, 10700 + 80 * i) for i in range(8)],
}
PREFIXES: dict[str, tuple[int, Step]] = {
    "4-on-4k": (4096, [(1, 4196 + 50 * i) for i in range(4)]),
    "8-on-8k": (8192, STEPS["8-near-11k"]),
    "64-on-1k": (1024, [(1, 1124 + 4 * i) for i in range(64)]),
    "64-on-8k": (8192, [(1, 8292 + 4 * i) for i in range(64)]),
}
"""The tokens that all sequences of a step start with, and the step."""


def torch_call(case: Case, inputs: Inputs) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
    )
    return out.transpose(1, 2)


def dense_call(case: Case, inputs: Inputs, **options: Any) -> Call:
    return partial(qmill.attention, *inputs, case.causal, **options)


def packed_call(case: Case, inputs: Inputs) -> Call:
    """Keys and values, and queries too if they have the same shape, interleaved head by head."""
    first = 0 if inputs[0].shape == inputs[1].shape else 1
    views = torch.stack(inputs[first:], 3).unbind(3)
    return partial(qmill.attention, *inputs[:first], *views, case.causal)


def paged_call(case: Case, inputs: Inputs, kv_type: str = "bf16") -> Call:
    """Over a cache whose pages are shuffled."""
    q, k, v = inputs
    pages = case.batch * -(-case.keys // PAGE)
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(case.batch, -1)
    tokens = torch.arange(case.keys, dtype=torch.int32, device="cuda")
    cache = qmill.KvCache(pages, case.kv_heads, case.head_dim, kv_type, device="cuda")
    slots = table[:, tokens // PAGE] * PAGE + tokens % PAGE
    cache.write(slots.flatten(), k.flatten(0, 1), v.flatten(0, 1))
    lengths = torch.full_like(table[:, 0], case.keys).contiguous()
    return partial(cache.attention, q, table, lengths, case.causal)


def variants(name: str, case: Case) -> dict[str, Callable[[Case, Inputs], Call]]:
    """Other ways to the same result."""
    if case.queries <= 16:
        types = ("bf16", *TOLERANCES)
        return {kind: partial(paged_call, kv_type=kind) for kind in types}
    if name not in ("llm-2k", "llm-8k", "flux", "sdxl"):
        return {}
    return {"packed": packed_call, "paged": paged_call, "mma": partial(dense_call, path="mma")}


def peer_call(backend: SDPBackend, case: Case, inputs: Inputs) -> torch.Tensor:
    with sdpa_kernel(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch_call(case, inputs)


def measure(name: str, case: Case, from_rest: bool) -> tuple[Row, list[Row]]:
    """The case beside its peers, and its variants."""
    copies = case.inputs()
    reference = torch_call(case, copies[0])
    ours: dict[str, list[Call]] = {}
    for label, make in {"qmill": dense_call, **variants(name, case)}.items():
        ours[label] = [make(case, inputs) for inputs in copies]
        check(f"{name} {label}", ours[label][0](), reference, TOLERANCES.get(label, 0.02))
    if name == "llm-8k":
        for label, options in score_options(case).items():
            ours[label] = [dense_call(case, inputs, **options) for inputs in copies]
    peers: dict[str, list[Call]] = {}
    for peer, backend in PEERS.items():
        with contextlib.suppress(RuntimeError):  # It has no kernel for this shape.
            peer_call(backend, case, copies[0])
            peers[peer] = [partial(peer_call, backend, case, inputs) for inputs in copies]

    timings = (time_in_turn if from_rest else time_sustained)(ours | peers)
    times = {label: timing.median for label, timing in timings.items()}
    plain = times["qmill"]
    row: Row = {"case": name, "qmill": plain, "spread": timings["qmill"].spread}
    row |= {peer: times.get(peer) for peer in PEERS}
    row["TFLOP/s"] = case.flops() / plain / 1e6
    row["TB/s"] = sum(x.nbytes for x in (*copies[0], reference)) / plain / 1e6
    return row, [
        {"case": name, "variant": label, "us": times[label], "of plain": times[label] / plain}
        for label in ours
        if label != "qmill"
    ]


def score_options(case: Case) -> dict[str, dict[str, Any]]:
    """The window and the pattern each keep about a quarter of the causal scores."""
    slopes = 2 ** (-8 * torch.arange(1, case.heads + 1, device="cuda") / case.heads)
    return {
        "soft cap": {"soft_cap": 30},
        "ALiBi": {"alibi_slopes": slopes},
        "window": {"window": round(0.134 * case.keys)},
        "block-sparse": {"block_sparsity": qmill.BlockSparsity(64, 4, 5)},
    }


class Layer:
    """One layer's part of a step, over a cache of shuffled pages.

    The sequences share the pages of their first `prefix` tokens, and with `packs` the op knows it.
    """

    def __init__(self, step: Step, kv_type: str, prefix: int = 0, packs: bool = False) -> None:
        tokens, lengths = zip(*step, strict=True)
        counts = [prefix // PAGE, *(-(-(length - prefix) // PAGE) for length in lengths)]
        shared, *own = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        pages = [torch.cat((shared, rest)) for rest in own]
        draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        indices = partial(torch.tensor, dtype=torch.int32, device="cuda")
        self._step = step
        self._starts = [0, *itertools.accumulate(tokens)]
        self._table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
        self._slots = torch.arange(sum(counts) * PAGE, dtype=torch.int32, device="cuda")
        self._cache = qmill.KvCache(sum(counts), KV_HEADS, HEAD_DIM, kv_type, device="cuda")
        self._cache.write(self._slots, *draw(2, len(self._slots), KV_HEADS, HEAD_DIM))
        self._qkv = draw(sum(tokens), HEADS + 2 * KV_HEADS, HEAD_DIM)
        self._rope = qmill.Rope(HEAD_DIM, device="cuda")
        prefixes, _ = qmill.find_shared_prefixes(self._table.cpu(), indices(lengths).cpu())
        self.call = partial(
            self._cache.self_attention,
            self._qkv.flatten(1),
            self._table,
            indices(lengths),
            indices(self._starts) if max(tokens) > 1 else None,
            rope=self._rope,
            settled=True,
            max_new_tokens=max(tokens),
            shared_prefixes=indices(prefixes) if packs else None,
        )

    def check(self, name: str) -> None:
        """Against Torch's attention over what the cache then holds."""
        out = self.call().unflatten(1, (HEADS, HEAD_DIM))
        for pages, start, (new, length) in zip(self._table, self._starts, self._step, strict=False):
            if length == 0:
                continue
            positions = self._slots[:length]
            k, v = self._cache.read(pages[positions // PAGE] * PAGE + positions % PAGE, "bfloat16")
            q = self._rope(self._qkv[start : start + new, :HEADS], positions[-new:])
            reference = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(0, 1)[None] for x in (q, k, v)),
                attn_mask=positions <= positions[-new:, None],
                enable_gqa=True,
            )
            check(name, out[start : start + new], reference[0].transpose(0, 1), 0.02)


def layer_calls(
    name: str, step: Step, kv_type: str, prefix: int = 0, packs: bool = False
) -> list[Call]:
    """Of enough layers that L2 does not help."""
    keys = prefix + sum(length - prefix for _, length in step)
    count = min(copies_to_rotate(KV_HEADS * HEAD_DIM * keys), LAYERS)
    layers = [Layer(step, kv_type, prefix, packs) for _ in range(count)]
    layers[0].check(f"{name} {kv_type}")
    return [layer.call for layer in layers]


def measure_step(name: str, step: Step) -> Row:
    """Microseconds for each type of cache."""
    calls = {kind: layer_calls(name, step, kind) for kind in ("bf16", *TOLERANCES)}
    return {"step": name, **{kind: timing.median for kind, timing in time_in_turn(calls).items()}}


def measure_prefix(name: str, prefix: int, step: Step) -> Row:
    """Microseconds without and with `shared_prefixes`."""
    calls = {
        f"{kind}{', shared' if packs else ''}": layer_calls(name, step, kind, prefix, packs)
        for kind in ("bf16", "fp8")
        for packs in (False, True)
    }
    return {"prefix": name, **{kind: timing.median for kind, timing in time_in_turn(calls).items()}}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--prefixes", nargs="*", choices=PREFIXES, default=list(PREFIXES))
    parser.add_argument(
        "--from-rest", action="store_true", help="rest before each sample of a case"
    )
    args = parser.parse_args()
    report = Report(args.json)
    others = []
    for name in args.cases:
        row, more = measure(name, CASES[name], args.from_rest)
        report.add(row)
        others += more
    for row in others:
        report.add(row)
    for name in args.steps:
        report.add(measure_step(name, STEPS[name]))
    for name in args.prefixes:
        report.add(measure_prefix(name, *PREFIXES[name]))


if __name__ == "__main__":
    main()
