"""Times `qmill.gated_delta_rule` with Qwen3.5-27B's heads, in bfloat16.

Each call includes the gates and the l2 norms, and is timed with and without the gated output norm.
"TB/s" counts one read and one write of the states. If flash-linear-attention is installed, it runs
beside the call without the norm, and is given its gates ready-made and contiguous inputs.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from harness import Report, argument_parser, check, copies_to_rotate, time_calls
from torch.nn.functional import normalize, rms_norm, silu, softplus

import qmill

KEY_HEADS, HEADS, DIM = 16, 48, 128
WIDTHS = [KEY_HEADS * DIM] * 2 + [HEADS * DIM] * 2 + [HEADS] * 2
CASES = {
    "1 x 512": [512],
    "1 x 2048": [2048],
    "1 x 8192": [8192],
    "8 x 1024": [1024] * 8,
    "63 x 1 and 1985": [1] * 63 + [1985],
    "1 x 1": [1],
    "8 x 1": [1] * 8,
    "64 x 1": [1] * 64,
    "256 x 1": [1] * 256,
    "64 x 4": [4] * 64,
}
TOLERANCE = 4 * 2**-8  # Four operands are rounded to bfloat16 on the way to a result.


@dataclass
class Layer:
    """The inputs of one call. Sequences of different lengths are packed."""

    lengths: list[int]

    def __post_init__(self) -> None:
        lengths, packed = self.lengths, len(set(self.lengths)) > 1
        rows = [sum(lengths)] if packed else [len(lengths), lengths[0]]
        self.tokens = torch.randn(*rows, sum(WIDTHS), device="cuda", dtype=torch.bfloat16)
        self.ends = torch.tensor(lengths, device="cuda").cumsum(0).int() if packed else None
        self.a_log, self.dt_bias = torch.randn(2, HEADS, device="cuda") - 2
        self.norm_weight = torch.randn(DIM, device="cuda")
        self.state = torch.randn(len(lengths), HEADS, DIM, DIM, device="cuda")

    def run(self, norm: bool) -> torch.Tensor:
        q, k, v, z, a, b = self.tokens.split(WIDTHS, -1)
        inputs = q, k, v, a, b, self.a_log, self.dt_bias, self.state
        gate, weight = (z, self.norm_weight) if norm else (None, None)
        return qmill.gated_delta_rule(*inputs, True, z=gate, norm_weight=weight, ends=self.ends)

    def by_head(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """q, k, v and z, the logarithm of the decay, and beta."""
        *vectors, a, b = tokens.split(WIDTHS, -1)
        heads = [x.unflatten(-1, (-1, DIM)).contiguous() for x in vectors]
        return *heads, -self.a_log.exp() * softplus(a + self.dt_bias), b.sigmoid()

    def last_outputs(self) -> torch.Tensor:
        """Those of the last sequence, with the norm, in float64."""
        q, k, v, z, g, beta = self.by_head(self.tokens.flatten(0, -2)[-self.lengths[-1] :].double())
        q, k = (normalize(x, dim=-1).repeat_interleave(HEADS // KEY_HEADS, 1) for x in (q, k))
        q, k = q[:, :, None] / DIM**0.5, k[:, :, None]
        state, out = self.state[-1].double(), []
        for t, decay in enumerate(g.exp()[..., None, None]):
            state *= decay
            state.baddbmm_(k[t].mT, beta[t, :, None, None] * (v[t, :, None] - k[t] @ state))
            out.append((q[t] @ state)[:, 0])
        return (rms_norm(torch.stack(out), [DIM], eps=1e-6) * self.norm_weight * silu(z)).flatten(1)

    def peer(self) -> Callable[[], object]:
        ops = importlib.import_module("fla.ops.gated_delta_rule")
        q, k, v, _, g, beta = self.by_head(self.tokens)
        op = ops.chunk_gated_delta_rule if q.shape[1] > 16 else ops.fused_recurrent_gated_delta_rule
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return partial(op, q, k, v, g=g, beta=beta, initial_state=self.state, **options)


def time_case(report: Report, case: str, lengths: list[int]) -> None:
    state_bytes = len(lengths) * HEADS * DIM * DIM * 4
    copies = copies_to_rotate(state_bytes + sum(lengths) * sum(WIDTHS) * 2)
    layers = [Layer(lengths) for _ in range(copies)]
    expected = layers[0].last_outputs()
    check(case, layers[0].run(True).flatten(0, -2)[-lengths[-1] :], expected, TOLERANCE)

    whole = time_calls([partial(layer.run, True) for layer in layers])
    plain = time_calls([partial(layer.run, False) for layer in layers])
    has_peer = importlib.util.find_spec("fla") is not None and layers[0].ends is None
    peer = time_calls([layer.peer() for layer in layers]).median if has_peer else None
    report.add(
        {
            "gated_delta_rule": case,
            "us": whole.median,
            "spread": whole.spread,
            "TB/s": 2 * state_bytes / whole.median / 1e6 if max(lengths) <= 16 else None,
            "without norm us": plain.median,
            "flash-linear-attention us": peer,
        }
    )


def main() -> None:
    report = Report(argument_parser(__doc__).parse_args().json)
    for case, lengths in CASES.items():
        time_case(report, case, lengths)


if __name__ == "__main__":
    main()
