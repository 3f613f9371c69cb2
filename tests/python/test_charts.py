import runpy
from pathlib import Path

import pytest

charts = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "charts.py"))


def matmul_row(tokens, cublas, torch, rows=8):
    peers = {"cuBLAS bf16": cublas, "Torch int4": torch, "Humming int4": None}
    return {"format": "Q4_K", "rows": rows, "cols": 4, "tokens": tokens, **peers}


def bench_row(speed, n_prompt=0, n_gen=0, **more):
    return {"n_prompt": n_prompt, "n_gen": n_gen, "n_depth": 0, "avg_ts": speed, **more}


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


def test_the_models_chart_pairs_the_tests_that_both_ran():
    own = [bench_row(900, 512), bench_row(50, 0, 128), bench_row(300, 0, 128, n_parallel=8)]
    peer = [bench_row(25, 0, 128), bench_row(300, 512)]
    axes = charts["models_chart"]({"M": (own, peer)}).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["M, prefill 512", "M, decode 128"]
    assert [bar.get_width() for bar in axes.patches] == [3, 2]
    with pytest.raises(SystemExit, match="no test in common"):
        charts["models_chart"]({"M": (own[2:], peer)})
