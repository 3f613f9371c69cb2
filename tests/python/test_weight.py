"""Formats and quantizers, pinned to the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

import qmill
from support.blocks import FORMATS, decode, random_blocks


@pytest.mark.parametrize("format", FORMATS)
def test_values_and_bytes_equal_the_gguf_package(device, format):
    blocks = random_blocks(np.random.default_rng(0), format, 67, 768)
    w = qmill.Weight.from_gguf(blocks, format, device)
    assert (w.shape, w.format) == ((67, 768), format)
    np.testing.assert_array_equal(w.to_numpy(), decode(blocks, format))
    np.testing.assert_array_equal(w.to_gguf(), blocks)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16"])
def test_quantizing_gives_the_gguf_packages_bytes(format):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((64, 576)) * np.logspace(-6, 3, 64)[:, None]
    values[0], values[1] = 0, -3
    values[2] = rng.integers(-16, 17, 576) / 2  # Ties, in rounding and for the largest value.
    values = values.astype(np.float32)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)
    np.testing.assert_array_equal(qmill.Weight.quantize(values, format, "cpu").to_gguf(), expected)


def test_takes_what_the_gguf_reader_gives(tiny_gguf):
    stored = next(t for t in gguf.GGUFReader(tiny_gguf).tensors if t.data.ndim == 2)
    assert not stored.data.flags.writeable
    w = qmill.Weight.from_gguf(stored.data, stored.tensor_type, "cpu")
    np.testing.assert_array_equal(w.to_numpy(), stored.data)


def test_takes_a_torch_view_from_any_device(device):
    blocks = random_blocks(np.random.default_rng(0), "Q8_0", 8, 64)
    view = torch.from_numpy(blocks).to(device)[::2]
    w = qmill.Weight.from_gguf(view, "q8_0", view.device)
    np.testing.assert_array_equal(w.to_gguf(), blocks[::2])


@pytest.mark.parametrize(
    ("blocks", "format", "device", "message"),
    [
        (np.zeros((2, 18), np.uint8), "Q9_9", "cpu", "Q9_9"),
        (np.zeros((2, 19), np.uint8), "Q4_0", "cpu", "19 bytes"),
        (np.zeros((2, 18), np.int32), "Q4_0", "cpu", "int32"),
        (np.zeros(18, np.uint8), "Q4_0", "cpu", "two axes"),
        (np.zeros((1, 2, 2, 18), np.uint8), "Q4_0", "cpu", "two axes or three"),
        (np.zeros((2, 18), np.uint8), "Q4_0", "tpu", "tpu"),
        (b"bytes", "Q4_0", "cpu", "bytes"),
    ],
)
def test_bad_blocks_are_refused(blocks, format, device, message):
    with pytest.raises(ValueError, match=message):
        qmill.Weight.from_gguf(blocks, format, device)


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_a_nan_in_fp8_is_refused(nan):
    codes = np.full((2, 64), 0x7E, np.uint8)
    assert (qmill.Weight.from_gguf(codes, "F8_E4M3", "cpu").to_numpy() == 448).all()
    codes[1, 63] = nan
    with pytest.raises(ValueError, match="the codes hold a NaN"):
        qmill.Weight.from_gguf(codes, "F8_E4M3", "cpu")


def test_an_absent_gpu_is_named():
    with pytest.raises(RuntimeError, match="cuda:99"):
        qmill.Weight.from_gguf(np.zeros((2, 18), np.uint8), "Q4_0", "cuda:99")


@pytest.mark.parametrize(
    ("values", "format", "message"),
    [
        (np.ones((2, 33)), "Q8_0", "33 columns"),
        (np.ones((2, 256)), "Q4_K", "Q4_K"),
        (np.full((2, 32), np.nan), "Q8_0", "NaN"),
    ],
)
def test_what_cannot_be_quantized_is_refused(values, format, message):
    with pytest.raises(ValueError, match=message):
        qmill.Weight.quantize(values, format, "cpu")
