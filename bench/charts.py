"""Draws the benchmarks' results as charts. The output's suffix chooses SVG or PNG."""

import argparse
import itertools
import json
import re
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


def _table_of_models(page: str) -> list[dict[str, str]]:
    """The rows of the first table under the page's heading "Whole models"."""
    section = page.partition("## Whole models")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)
    if not table:
        raise SystemExit('error: the page has no table under "Whole models"')
    headings, _, *lines = (
        [cell.strip(" *†") for cell in line.split("|")[1:-1]] for line in table[0].splitlines()
    )
    rows = [dict(zip(headings, line, strict=True)) for line in lines]
    for above, row in itertools.pairwise(rows):
        row["Model"] = row["Model"] or above["Model"]
    return rows


def models_chart(page: str) -> Figure:
    """qmill's speed over each peer's, in the tests of the page's table that several peers ran."""
    rows = _table_of_models(page)
    peers = [heading for heading in rows[0] if heading not in {"Model", "Test", "qmill"}]
    rows = [row for row in rows if sum(bool(row[peer]) for peer in peers) > 1]
    figure = Figure((9, 1.2 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    thickness = 0.85 / len(peers)
    for index, peer in enumerate(peers):
        ran = {place: row for place, row in enumerate(rows) if row[peer]}
        bars = axes.barh(
            [place + (index - (len(peers) - 1) / 2) * thickness for place in ran],
            [_number(row["qmill"]) / _number(row[peer]) for row in ran.values()],
            thickness,
            label=peer,
        )
        labels = [f" {row['qmill']} against {row[peer]}" for row in ran.values()]
        axes.bar_label(bars, labels, fontsize="small", bbox={"color": "white", "pad": 0}, padding=2)
    axes.set_yticks(range(len(rows)), [f"{row['Model']}, {row['Test'].lower()}" for row in rows])
    axes.axvline(1, color="black", linestyle="--")
    axes.set(xlabel="qmill's tokens a second over the peer's", xmargin=0.3, ymargin=0.01)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(peers))
    return figure


def _number(cell: str) -> float:
    return float(cell.replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    charts = parser.add_subparsers(dest="chart", required=True)
    matmul = charts.add_parser("matmul", help="speed against the number of tokens")
    matmul.add_argument("report", help="from `bench/matmul.py --json`")
    matmul.add_argument("--formats", nargs="+", default=["Q4_K", "Q6_K", "Q8_0", "IQ2_XS"])
    models = charts.add_parser("models", help="whole models against their peers")
    models.add_argument("report", help="docs/performance.md")
    for chart in (matmul, models):
        chart.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()

    report = Path(options.report).read_text(encoding="utf-8")
    with mpl.rc_context(_STYLE):
        if options.chart == "matmul":
            figure = matmul_chart(json.loads(report), options.formats)
        else:
            figure = models_chart(report)
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
