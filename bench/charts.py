"""Draws the benchmarks' JSON files as charts. The output's suffix chooses SVG or PNG."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

Row = dict[str, Any]

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "qmill",  # The same figures give the same file.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_PEER_COLOURS = {"cuBLAS bf16": "black", "Torch int4": "silver", "Humming int4": "grey"}


def matmul_chart(report: Row, formats: list[str]) -> Figure:
    """Each format's speed over cuBLAS's against the number of tokens, on the largest matrix."""
    rows = [row for row in report["rows"] if "format" in row]
    shape = max((row["rows"], row["cols"]) for row in rows)
    rows = [row for row in rows if (row["rows"], row["cols"]) == shape]
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for format in formats:
        own = [row for row in rows if row["format"] == format]
        if not own:
            raise SystemExit(f"error: the report has no rows for {format}")
        tokens = [row["tokens"] for row in own]
        axes.plot(tokens, [row["cuBLAS bf16"] for row in own], "o-", label=f"qmill {format}")
    for peer, colour in _PEER_COLOURS.items():
        # A peer's column holds its time over qmill's.
        speeds = {row["tokens"]: row["cuBLAS bf16"] / row[peer] for row in own if row[peer]}
        if speeds:
            axes.plot(list(speeds), list(speeds.values()), "--", color=colour, label=peer)
    axes.set(
        title=f"Matmul of {shape[0]} x {shape[1]} with bfloat16 activations, {report['gpu']}",
        xlabel="Tokens",
        ylabel="Speed over cuBLAS's on bfloat16 weights",
        xscale="log",
        ylim=(0, None),
    )
    axes.set_xticks(tokens, map(str, tokens))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.legend()
    return figure


def _speeds_by_test(rows: list[Row]) -> dict[str, float]:
    """From the rows of `qmill bench` or of `llama-bench`, which runs one sequence."""
    speeds = {}
    for row in rows:
        test = f"prefill {row['n_prompt']}" if row["n_prompt"] else f"decode {row['n_gen']}"
        if row["n_depth"]:
            test += f" at depth {row['n_depth']}"
        if row.get("n_parallel", 1) > 1:
            test += f", {row['n_parallel']} sequences"
        speeds[test] = row["avg_ts"]
    return speeds


def models_chart(models: dict[str, tuple[list[Row], list[Row]]]) -> Figure:
    """qmill's speed over llama.cpp's, in each test that both ran. `models` has qmill's first."""
    bars = {}
    for name, reports in models.items():
        own, peer = map(_speeds_by_test, reports)
        if not own.keys() & peer.keys():
            raise SystemExit(f"error: the two reports of {name} have no test in common")
        bars |= {f"{name}, {test}": (own[test], peer[test]) for test in own if test in peer}
    figure = Figure((9, 0.8 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [own / peer for own, peer in bars.values()])
    axes.bar_label(drawn, [f" {own:,.0f} against {peer:,.0f}" for own, peer in bars.values()])
    axes.axvline(1, color="black", linestyle="--")
    axes.set(xlabel="qmill's tokens a second over llama.cpp's", xmargin=0.5)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.invert_yaxis()
    return figure


def _read(path: str) -> Any:
    return json.loads(Path(path).read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    charts = parser.add_subparsers(dest="chart", required=True)
    matmul = charts.add_parser("matmul", help="speed against the number of tokens")
    matmul.add_argument("report", help="from `bench/matmul.py --json`")
    matmul.add_argument("--formats", nargs="+", default=["Q4_K", "Q6_K", "Q8_0", "IQ2_XS"])
    models = charts.add_parser("models", help="whole models against llama.cpp")
    models.add_argument(
        "--model",
        nargs=3,
        action="append",
        required=True,
        metavar=("NAME", "QMILL", "LLAMA"),
        help="a name, and the output of `qmill bench -o json` and `llama-bench -o json`",
    )
    for chart in (matmul, models):
        chart.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()

    with mpl.rc_context(_STYLE):
        if options.chart == "matmul":
            figure = matmul_chart(_read(options.report), options.formats)
        else:
            figure = models_chart({name: (_read(a), _read(b)) for name, a, b in options.model})
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
