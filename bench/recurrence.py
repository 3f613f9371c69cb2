"""Times `qmill.rg_lru` and `qmill.causal_conv` at RecurrentGemma-2B's width, in bfloat16.

The RG-LRU has separate gates with biases and the GELU branch, and so moves 10 bytes an element. Its
baseline is one fused elementwise Triton kernel with the same four inputs and one output. The
convolution moves 4 bytes an element, and stands beside Torch's depthwise `conv1d`.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from harness import Report, argument_parser, check, copies_to_rotate, time_calls
from torch.nn.functional import conv1d, gelu, softplus

import qmill

CHANNELS, WIDTH = 2560, 4
SHAPES = [(1, 2048), (1, 8192), (8, 2048), (32, 2048), (1, 1), (256, 1)]
TOLERANCE = 2**-8  # One rounding to bfloat16.


@triton.jit
def _add_four(a, b, c, d, out, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(a + i) + tl.load(b + i) + tl.load(c + i) + tl.load(d + i))


def same_traffic(inputs: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(inputs[0])
    block = 512 if out.numel() % 2048 else 2048
    _add_four[(out.numel() // block,)](*inputs, out, block)
    return out


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def reference(inputs: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
    """From a zero state, by doubling the span that each token's map covers."""
    x, gate_x, gate_a, y = inputs.double()
    decay, y_bias, x_bias, a_bias = parameters.double()
    a = torch.exp(-8 * softplus(decay) * torch.sigmoid(gate_a + a_bias))
    h = torch.sqrt(1 - a * a) * x * torch.sigmoid(gate_x + x_bias)
    span = 1
    while span < len(h):
        h[span:] += a[span:] * h[:-span]
        a[span:] = a[span:] * a[:-span]
        span *= 2
    return h * gelu(y + y_bias, approximate="tanh")


def time_rg_lru(report: Report, batch: int, tokens: int) -> None:
    parameters = randn(4, CHANNELS)
    parameters[0] -= 5
    moved = batch * CHANNELS * (10 * tokens + 8)
    copies = [
        (randn(4, batch, tokens, CHANNELS), torch.zeros(batch, CHANNELS, device="cuda"))
        for _ in range(copies_to_rotate(moved))
    ]

    def call(inputs: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        x, gate_x, gate_a, y = inputs
        decay, *biases = parameters
        return qmill.rg_lru(x, decay, gate_x, gate_a, state, y, *biases, resume=True)

    case = f"{batch} x {tokens}"
    check(case, call(*copies[0])[-1], reference(copies[0][0][:, -1], parameters), TOLERANCE)
    ours = time_calls([partial(call, *copy) for copy in copies])
    baseline = time_calls([partial(same_traffic, inputs) for inputs, _ in copies])
    report.add(
        {
            "rg_lru": case,
            "us": ours.median,
            "spread": ours.spread,
            "TB/s": moved / ours.median / 1e6,
            "elementwise us": baseline.median,
        }
    )


def time_causal_conv(report: Report, batch: int, tokens: int) -> None:
    weight, bias = randn(CHANNELS, WIDTH), randn(CHANNELS)
    moved = batch * CHANNELS * (4 * tokens + 8 * (WIDTH - 1))
    copies = [
        (randn(batch, tokens, CHANNELS), torch.zeros(batch, WIDTH - 1, CHANNELS, device="cuda"))
        for _ in range(copies_to_rotate(moved))
    ]

    def call(x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return qmill.causal_conv(x, weight, state, bias, resume=True)

    def in_torch(x: torch.Tensor) -> torch.Tensor:
        w, b = weight.to(x.dtype)[:, None], bias.to(x.dtype)
        return conv1d(x.mT, w, b, padding=WIDTH - 1, groups=CHANNELS)[..., :tokens].mT

    case = f"{batch} x {tokens}"
    check(case, call(*copies[0])[-1:], in_torch(copies[0][0][-1:].double()), TOLERANCE)
    ours = time_calls([partial(call, *copy) for copy in copies])
    baseline = time_calls([partial(in_torch, x) for x, _ in copies])
    report.add(
        {
            "causal_conv": case,
            "us": ours.median,
            "spread": ours.spread,
            "TB/s": moved / ours.median / 1e6,
            "Torch us": baseline.median,
        }
    )


def main() -> None:
    report = Report(argument_parser(__doc__).parse_args().json)
    for time_op in (time_rg_lru, time_causal_conv):
        for batch, tokens in SHAPES:
            time_op(report, batch, tokens)


if __name__ == "__main__":
    main()
