"""The programs in examples/, today's and the last release's.

Those in C++ are built against an installed and then moved package.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import qmill
from qmill._engine import Engine, LoadOptions
from support.gguf_files import convert_to_gguf
from support.requests import tokens_of

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("QMILL_BUILD_DIR", "build")
RELEASE = Path(__file__).with_name("data") / "release-0.1.0"


def output_of(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    if not (BUILD / "libqmill.so").exists():
        pytest.skip("needs the whole build, as `make test` makes it")
    folder = tmp_path_factory.mktemp("package")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module", params=[ROOT, RELEASE], ids=["today", "release"])
def examples(request):
    return request.param / "examples"


@pytest.fixture(scope="module")
def programs(examples, package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    output_of("cmake", "-S", examples / "cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={package}")
    output_of("cmake", "--build", folder)
    return folder


def test_the_library_exports_the_public_functions_and_no_internal_ones(package):
    symbols = output_of("nm", "-DC", "--defined-only", next(package.glob("lib*/libqmill.so")))
    assert all("qmill::" in line for line in symbols.splitlines())
    headers = "".join(path.read_text() for path in (package / "include/qmill").iterdir())
    declared = re.findall(r"^(?!constexpr|inline)\w[^(=\n]* (\w+)\(", headers, re.MULTILINE)
    assert set(re.findall(r" T qmill::([a-z]\w+)[(\[]", symbols)) == set(declared)
    assert not re.search(r" \w qmill::[a-z]\w+::", symbols)


def test_cpp_multiplies_by_a_gguf_tensor(programs, tiny, tmp_path):
    path = convert_to_gguf(tiny, tmp_path / "m.gguf", "Q4_0")
    tensor = next(t for t in gguf.GGUFReader(path).tensors if "ffn_up" in t.name)
    values = gguf.dequantize(tensor.data, tensor.tensor_type)
    printed = output_of(programs / "multiply", path, tensor.data_offset, "Q4_0", *values.shape)
    np.testing.assert_allclose(np.array(printed.split(), float), values.sum(axis=1), atol=1e-4)


def test_cpp_generates_from_token_ids(programs, tiny_gguf):
    expected = tokens_of(Engine(tiny_gguf, LoadOptions()), [5, 6, 7], 16, ignore_eos=True)
    printed = output_of(programs / "generate", tiny_gguf, 5, 6, 7)
    assert list(map(int, printed.split())) == expected


@pytest.mark.parametrize("examples", [ROOT], ids=["today"], indirect=True)
def test_cpp_answers_several_requests(programs, tiny_gguf):
    engine = Engine(tiny_gguf, LoadOptions())
    printed = output_of(programs / "requests", tiny_gguf, "5,6,7", "9")
    answers = [list(map(int, line.split())) for line in printed.splitlines()]
    assert answers == [tokens_of(engine, prompt, 16) for prompt in ([5, 6, 7], [9])]


def test_python_generates(examples, tiny):
    expected = "".join(qmill.Model(tiny).generate("Why is the sky blue?", 48, 0))
    printed = output_of(sys.executable, examples / "generate.py", tiny)
    assert printed.split() == expected.split()


def test_python_quantizes_linear_layers(examples):
    printed = output_of(sys.executable, examples / "quantize_linear.py")
    assert 0 < float(printed.split()[-1]) < 0.02


def test_python_generates_in_transformers(examples, tiny, tiny_gguf):
    printed = output_of(sys.executable, examples / "transformers_gguf.py", tiny_gguf, tiny)
    assert re.search(r"The sky is blue because.", printed, re.DOTALL)
