"""What a CUDA build says when the NVIDIA driver cannot serve it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import qmill
from qmill import _native

OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
PROGRAM = """
import numpy as np, qmill, qmill._native
qmill._native.keep_torch_out()
matrix = np.ones((16, 32), np.float32)
print(qmill.Weight.quantize(matrix, "Q8_0").device)
qmill.Weight.quantize(matrix, "Q8_0", "cuda")
"""


def without_gpus(monkeypatch, problem):
    library = SimpleNamespace(cuda_device_count=lambda: 0, cuda_driver_problem=lambda: problem)
    monkeypatch.setattr(_native, "library", lambda: library)


def test_auto_says_why_it_leaves_a_gpu_unused(monkeypatch):
    without_gpus(monkeypatch, "the NVIDIA driver is too old")
    with pytest.warns(RuntimeWarning, match="on the CPU: the NVIDIA driver is too old"):
        assert _native.resolve_device("auto") == "cpu"


@pytest.mark.filterwarnings("error")
def test_auto_takes_the_cpu_quietly_on_a_machine_without_a_gpu(monkeypatch):
    without_gpus(monkeypatch, "")
    assert _native.resolve_device("auto") == "cpu"


def test_an_old_driver_is_named_with_the_one_that_is_needed(tmp_path):
    with pytest.raises(RuntimeError) as refusal:
        qmill.Weight.quantize(np.ones((16, 32), np.float32), "Q8_0", "cuda:9999")
    if "CPU alone" in str(refusal.value):
        pytest.skip("needs a CUDA build")
    compile = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile, input=OLD_DRIVER, text=True, check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        check=False,
        env=environment,
        capture_output=True,
        text=True,
    )
    problem = "the NVIDIA driver is too old: it supports CUDA 11.4, and this build of qmill needs"
    assert done.stdout == "cpu\n"
    assert f"running on the CPU: {problem}" in done.stderr
    assert f"cannot use cuda:0: {problem}" in done.stderr
