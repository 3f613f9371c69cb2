"""Random GGUF blocks, and how results are compared."""

import gguf
import numpy as np

# Where each format's fp16 scales lie in its block. Every other byte may have any value.
SCALE_OFFSETS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "IQ3_XXS": [0],
    "IQ3_S": [0],
    "IQ2_XXS": [0],
    "IQ2_XS": [0],
    "IQ2_S": [0],
    "IQ1_S": [0],
    "IQ1_M": [],
    "MXFP4": [],
    "NVFP4": [],
    "TQ2_0": [64],
}
FORMATS = [*SCALE_OFFSETS, "F32", "F16", "BF16"]


def decode(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])


def random_bytes(rng, format, rows, cols):
    """[rows, blocks, block_bytes]."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    return rng.integers(256, size=(rows, cols // values, size), dtype=np.uint8)


def set_scale(blocks, offset, scales):
    blocks[..., offset : offset + 2] = scales.astype(np.float16)[..., None].view(np.uint8)


def random_blocks(rng, format, rows, cols):
    """uint8 [rows, row_bytes] that use every code, with scales of either sign."""
    if format not in SCALE_OFFSETS:
        values = rng.standard_normal((rows, cols), np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)
    blocks = random_bytes(rng, format, rows, cols)
    for offset in SCALE_OFFSETS[format]:
        set_scale(blocks, offset, rng.uniform(-0.01, 0.01, blocks.shape[:2]))
    if format == "IQ1_M":  # Its scale's top four bits: keep the sign, and a small exponent.
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x10
    if format == "MXFP4":
        blocks[..., 0] = rng.integers(118, 124, blocks.shape[:2])
    if format == "NVFP4":
        blocks[..., :4] %= 32
    return blocks.reshape(rows, -1)


def random_matrix(rng, format, rows, cols):
    """Blocks whose values have a mean near 0 and a deviation near 1 / sqrt(cols)."""
    blocks = random_bytes(rng, format, rows, cols)
    scales = rng.uniform(0.7, 1.3, blocks.shape[:2]) / cols**0.5
    if format == "Q4_K":
        set_scale(blocks, 0, scales / 260)
        set_scale(blocks, 2, scales / 260 * 7.5)
    elif format == "MXFP4":
        blocks[..., 0] = 127 + np.round(np.log2(scales / 2.93))
    else:
        deviation = {"Q5_0": 9.2, "Q6_K": 1370, "Q8_0": 74}[format]
        set_scale(blocks, SCALE_OFFSETS[format][0], scales / deviation)
    return blocks.reshape(rows, -1)


def row_error(actual, expected):
    """The largest relative Euclidean error of a row. NaN if there is any, which fails a `<`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
