import runpy
from pathlib import Path

import pytest

charts = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "charts.py"))


def matmul_row(tokens, cublas, torch, rows=8):
    peers = {"cuBLAS bf16": cublas, "Torch int4": torch, "Humming int4": None}
    return {"format": "Q4_K", "rows": rows, "cols": 4, "tokens": tokens, **peers}


def test_the_matmul_chart_gives_each_speed_over_cublas():
    rows = [matmul_row(1, 3, 1.5), matmul_row(64, 2, None), matmul_row(1, 9, 9, rows=4)]
    report = {"gpu": "A GPU", "rows": [*rows, {"experts": "2 of 8"}]}
    lines = charts["matmul_chart"](report, ["Q4_K"]).axes[0].lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines} == {
        "qmill Q4_K": [[1, 3], [64, 2]],
        "cuBLAS bf16": [[1, 1], [64, 1]],
        "Torch int4": [[1, 2]],
    }
    with pytest.raises(SystemExit, match="no rows for Q8_0"):
        charts["matmul_chart"](report, ["Q8_0"])


def test_the_models_chart_gives_qmills_speed_over_each_peers():
    page = """
## Whole models

| Model | Test | qmill | A | B | C |
|---|---|---|---|---|---|
| M | Decode | **3,000** | 1,000† | 1,500 | |
| | One peer | **9** | 3 | | |
| | Prefill | 50 | 10 | | **100** |

| Another | table |
"""
    axes = charts["models_chart"](page).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["M, decode", "M, prefill"]
    ratios = {bars.get_label(): [bar.get_width() for bar in bars] for bars in axes.containers}
    assert ratios == {"A": [3, 5], "B": [2], "C": [0.5]}
    with pytest.raises(SystemExit, match="no table"):
        charts["models_chart"]("## Whole models")
