"""Times `qmill.matmul` and `qmill.expert_matmul`, after checking each result.

Times are microseconds for all that a call launches. A peer's column is its time over qmill's with
bfloat16 activations, so above 1 qmill is faster.
"""

import argparse
from functools import partial

import matmul_peers
import torch
from harness import Report, Timing, argument_parser, check, copies_to_rotate, time_calls
from weights import FORMATS, RandomWeight, random_weight

import qmill

TOKENS = [1, 8, 16, 64, 512, 4096]
EXPERTS = [(128, 8, 768, 2048), (8, 2, 14336, 4096)]  # Count, used, rows, columns.
EXPERT_TOKENS = [1, 16, 512, 4096]
LEAST_ROUTINGS = 16  # How many tiles the experts fill differs from one routing to the next.

# Rows and columns of Q, K and V together, the output, gate and up together, and down.
PROJECTIONS = {
    "Llama 3 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama 3 70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "Qwen2.5 7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}
SWEEP_TOKENS = sorted({n for p in range(14) for n in (2**p, 2**p + 1, 3 * 2**p // 2) if n <= 8192})

PEERS = {
    "cuBLAS bf16": matmul_peers.cublas,
    "cuBLAS FP8": matmul_peers.cublas_fp8,
    "Torch int4": matmul_peers.torch_int4,
    "Humming int4": matmul_peers.humming,
}


def tolerance(dtype: torch.dtype, plan: str) -> float:
    """Four roundings to `dtype`. Rounding to int8 adds about 1%, and to FP8 about 2.7%."""
    rounding = 0.04 if "FP8" in plan else 0.025 if "int8" in plan else 0
    return 2 * float(torch.finfo(dtype).eps) + rounding


class Product:
    def __init__(self, format: str, rows: int, cols: int, options: argparse.Namespace) -> None:
        self.format, self.rows, self.cols = format, rows, cols
        self.options = {"path": options.path, "precision": options.precision}
        self.random = random_weight(format, rows, cols)
        self.weights = self.random.copies(copies_to_rotate(self.random.stored_bytes))

    def time(self, tokens: int, dtype: torch.dtype) -> tuple[Timing, str]:
        x = torch.randn(tokens, self.cols, device="cuda", dtype=dtype)
        plan = qmill.describe_matmul(x, self.weights[0], **self.options)
        y = qmill.matmul(x, self.weights[0], **self.options)
        check(f"{self.format}, {plan}", y, self.random.reference(x), tolerance(dtype, plan))
        # With many tokens, the activations and results alone push the weights out of L2.
        weights = self.weights[: max(2, len(self.weights) * 512 // max(tokens, 512))]
        calls = [partial(qmill.matmul, x, w, out=y, **self.options) for w in weights]
        return time_calls(calls), plan


def run_formats(report: Report, options: argparse.Namespace) -> None:
    shapes = [(format, 14336, 4096) for format in options.formats] + [("Q4_K", 4096, 4096)]
    for format, rows, cols in shapes:
        product = Product(format, rows, cols, options)
        for tokens in options.tokens:
            half, _ = product.time(tokens, torch.float16)
            timing, plan = product.time(tokens, torch.bfloat16)
            peers = {name: peer(tokens, rows, cols) for name, peer in PEERS.items()}
            report.add(
                {
                    "format": format,
                    "rows": rows,
                    "cols": cols,
                    "tokens": tokens,
                    "fp16": half.median,
                    "bf16": timing.median,
                    "spread": timing.spread,
                    "TB/s": product.random.stored_bytes / timing.median / 1e6,
                    "TFLOPS": 2 * tokens * rows * cols / timing.median / 1e6,
                    **{name: time and time / timing.median for name, time in peers.items()},
                    "plan": plan,
                }
            )


def time_experts(random: RandomWeight, used: int, tokens: int, path: str) -> tuple[Timing, str]:
    count, _, cols = random.weight.shape
    weights = random.copies(copies_to_rotate(random.stored_bytes))
    x = torch.randn(tokens, 1, cols, device="cuda", dtype=torch.bfloat16)
    # A call with few tokens reads few experts, so it takes more calls to go through them all.
    calls = max(len(weights) * -(-count // (tokens * used)), LEAST_ROUTINGS)
    ids = torch.rand(calls, tokens, count, device="cuda").topk(used).indices.int()
    plan = qmill.describe_expert_matmul(x, weights[0], ids[0], path=path)
    y = qmill.expert_matmul(x, weights[0], ids[0], path=path)
    check(f"experts, {plan}", y, random.reference(x).expand_as(y), tolerance(x.dtype, plan))
    product = partial(qmill.expert_matmul, x, path=path)
    return time_calls(
        [partial(product, weights[i % len(weights)], ids[i]) for i in range(calls)]
    ), plan


def run_experts(report: Report, options: argparse.Namespace) -> None:
    for count, used, rows, cols in EXPERTS:
        random = random_weight("Q4_K", rows, cols, count)
        for tokens in EXPERT_TOKENS:
            timing, plan = time_experts(random, used, tokens, options.path)
            report.add(
                {
                    "experts": f"{used} of {count}",
                    "rows": rows,
                    "cols": cols,
                    "tokens": tokens,
                    "bf16": timing.median,
                    "spread": timing.spread,
                    "TFLOPS": 2 * tokens * used * rows * cols / timing.median / 1e6,
                    "plan": plan,
                }
            )


def run_sweep(report: Report, options: argparse.Namespace) -> None:
    """Looks for a count of tokens that takes longer than a larger one."""
    for model, shapes in PROJECTIONS.items():
        for rows, cols in shapes:
            product = Product("Q4_K", rows, cols, options)
            times = [product.time(tokens, torch.bfloat16)[0].median for tokens in SWEEP_TOKENS]
            ratio, tokens = max(
                (t / min(times[i + 1 :]), SWEEP_TOKENS[i]) for i, t in enumerate(times[:-1])
            )
            report.add(
                {
                    "model": model,
                    "rows": rows,
                    "cols": cols,
                    "worst count": tokens,
                    "over the best larger one": ratio,
                    "times": " ".join(
                        f"{n}:{t:.1f}" for n, t in zip(SWEEP_TOKENS, times, strict=True)
                    ),
                }
            )


def main() -> None:
    suites = {"formats": run_formats, "experts": run_experts, "sweep": run_sweep}
    parser = argument_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=["formats", "experts"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--path", choices=["auto", "stream", "wgmma", "int8"], default="auto")
    parser.add_argument("--precision", choices=["16-bit", "native", "int8"], default="16-bit")
    options = parser.parse_args()
    report = Report(options.json)
    for suite in options.suites:
        suites[suite](report, options)


if __name__ == "__main__":
    main()
