"""Random weights in every format, with the values that they stand for."""

from dataclasses import dataclass

import gguf
import numpy as np
import numpy.typing as npt
import torch

import qmill

DISTINCT_ROWS = 128
"""A matrix repeats this many rows, which keeps its reference small."""

GROUPED = {"GPTQ4": 4, "GPTQ8": 8, "AWQ": 4}
"""The bits of each format that is not GGUF's. Their groups have 128 columns."""

FORMATS = [
    *("Q4_0", "Q4_K", "GPTQ4", "AWQ", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "GPTQ8"),
    *("Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("FP8", "FP8_BLOCK", "NVFP4", "W4A16", "TQ2_0"),
    *("IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M", "F16", "BF16", "F32"),
]


@dataclass(frozen=True)
class RandomWeight:
    weight: qmill.Weight
    values: torch.Tensor
    """float32 [DISTINCT_ROWS, cols], decoded without qmill."""
    stored_bytes: int

    def copies(self, count: int) -> list[qmill.Weight]:
        """The same weight in `count` places of the GPU's memory."""
        w = self.weight
        return [qmill.Weight._over(w._tensor.clone(), w._descriptor) for _ in range(count)]

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        """The product of `x` with any of the weight's matrices, in float32."""
        return (x.float() @ self.values.T).tile(self.weight.shape[-2] // DISTINCT_ROWS)


def random_weight(format: str, rows: int, cols: int, experts: int = 0) -> RandomWeight:
    rng = np.random.default_rng(0)
    if format in GROUPED:
        return _random_grouped(rng, format, rows, cols)
    if format == "W4A16":
        return _random_w4a16(rng, rows, cols)
    if format.startswith("FP8"):
        return _random_fp8((*([experts] if experts else []), rows, cols), format == "FP8_BLOCK")
    kind = gguf.GGMLQuantizationType[format]
    distinct = _random_blocks(rng, kind, cols)
    blocks = np.tile(distinct, (*([experts] if experts else []), rows // DISTINCT_ROWS, 1))
    values = torch.tensor(gguf.dequantize(distinct, kind), device="cuda")
    return RandomWeight(qmill.Weight.from_gguf(blocks, format, "cuda"), values, blocks.nbytes)


def _random_blocks(
    rng: np.random.Generator, kind: gguf.GGMLQuantizationType, cols: int
) -> npt.NDArray[np.uint8]:
    """Random bytes, less the blocks whose scales make them very large or very small."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if values == 1:
        normal = rng.standard_normal((DISTINCT_ROWS, cols), np.float32) / 16
        return np.asarray(gguf.quantize(normal, kind)).view(np.uint8)
    pool = rng.integers(256, size=(8192, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    pool = pool[(peaks > 0.01) & (peaks < 2)]
    return rng.choice(pool, (DISTINCT_ROWS, cols // values)).reshape(DISTINCT_ROWS, -1)


def _random_fp8(shape: tuple[int, ...], in_blocks: bool) -> RandomWeight:
    """With a scale for each row, or for each 128 x 128 block."""
    *experts, rows, cols = shape
    generator = torch.Generator().manual_seed(0)
    codes = (64 * torch.randn(DISTINCT_ROWS, cols, generator=generator)).to(torch.float8_e4m3fn)
    counts = (1, -(-cols // 128)) if in_blocks else (DISTINCT_ROWS, 1)
    scales = (1 + torch.rand(counts, generator=generator)) / 1024
    values = codes.float() * (scales.repeat_interleave(128, 1)[:, :cols] if in_blocks else scales)
    distinct = {"weight": codes.view(torch.uint8), "weight_scale": scales}
    tensors = {name: t.tile(*experts, rows // DISTINCT_ROWS, 1) for name, t in distinct.items()}
    weight = qmill.Weight.from_tensors(tensors, device="cuda")
    return RandomWeight(weight, values.cuda(), sum(t.nbytes for t in tensors.values()))


def _random_w4a16(rng: np.random.Generator, rows: int, cols: int) -> RandomWeight:
    """The 4-bit integers of compressed-tensors, in its usual groups of 128."""
    codes = rng.integers(16, size=(DISTINCT_ROWS, cols))
    scales = (rng.uniform(0.1, 0.2, (DISTINCT_ROWS, cols // 128)) / 16).astype(np.float16)
    values = (codes - 8) * scales.astype(np.float32).repeat(128, axis=1)
    words = (codes.reshape(DISTINCT_ROWS, -1, 8) << 4 * np.arange(8)).sum(axis=2)
    distinct = {"weight_packed": words.astype(np.uint32).view(np.int32), "weight_scale": scales}
    tensors = {name: np.tile(t, (rows // DISTINCT_ROWS, 1)) for name, t in distinct.items()}
    weight = qmill.Weight.from_tensors(
        {**tensors, "weight_shape": np.array([rows, cols])}, device="cuda"
    )
    stored_bytes = sum(t.nbytes for t in tensors.values())
    return RandomWeight(weight, torch.tensor(values, device="cuda").float(), stored_bytes)


def _random_grouped(rng: np.random.Generator, format: str, rows: int, cols: int) -> RandomWeight:
    bits = GROUPED[format]
    codes = rng.integers(2**bits, size=(cols, DISTINCT_ROWS))
    zeros = rng.integers(2**bits, size=(cols // 128, DISTINCT_ROWS))
    scales = (rng.uniform(0.1, 0.2, zeros.shape) / 2**bits).astype(np.float16)
    values = (codes - zeros.repeat(128, axis=0)) * scales.astype(np.float32).repeat(128, axis=0)
    order = np.array([0, 4, 1, 5, 2, 6, 3, 7]) if format == "AWQ" else np.arange(32 // bits)

    def words(fields: npt.NDArray[np.int64]) -> npt.NDArray[np.int32]:
        shifted = fields.reshape(len(fields), -1, len(order)) << bits * order
        return np.asarray(shifted.sum(axis=2)).astype(np.uint32).view(np.int32)

    distinct = (words(codes) if format == "AWQ" else words(codes.T).T, words(zeros), scales)
    qweight, qzeros, all_scales = (np.tile(tensor, rows // DISTINCT_ROWS) for tensor in distinct)
    if format == "AWQ":
        weight = qmill.Weight.from_awq(qweight, qzeros, all_scales, device="cuda")
    else:
        weight = qmill.Weight.from_gptq(qweight, qzeros, all_scales, None, bits, 128, 2, "cuda")
    stored_bytes = qweight.nbytes + qzeros.nbytes + all_scales.nbytes
    return RandomWeight(weight, torch.tensor(values.T, device="cuda").float(), stored_bytes)
