"""Other libraries' products of the same shape, in microseconds. None where one does not apply."""

import functools
import importlib.util

import torch
from harness import copies_to_rotate, time_calls

GROUP_SIZE = 128


def _activations(tokens: int, cols: int) -> torch.Tensor:
    return torch.randn(tokens, cols, device="cuda", dtype=torch.bfloat16)


@functools.cache
def cublas(tokens: int, rows: int, cols: int) -> float:
    """Dense bfloat16 weights."""
    x = _activations(tokens, cols)
    weights = [_activations(rows, cols) for _ in range(copies_to_rotate(2 * rows * cols))]
    return time_calls([functools.partial(torch.matmul, x, w.T) for w in weights]).median


@functools.cache
def cublas_fp8(tokens: int, rows: int, cols: int) -> float | None:
    """FP8 weights and activations that are already rounded, with one scale each and fast sums."""
    if tokens <= 64 or torch.cuda.get_device_capability() < (8, 9):
        return None
    x, one = _activations(tokens, cols).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    weights = [_activations(rows, cols).to(x.dtype) for _ in range(copies_to_rotate(rows * cols))]
    product = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
    return time_calls([functools.partial(product, x, w.T, one, one) for w in weights]).median


@functools.cache
def torch_int4(tokens: int, rows: int, cols: int) -> float | None:
    """PyTorch's kernel, which is meant for few tokens."""
    if tokens > 64:
        return None
    x = _activations(tokens, cols)
    codes = torch.randint(256, (rows, cols // 2), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(cols // GROUP_SIZE, rows, 2, device="cuda", dtype=torch.bfloat16)
    calls = [
        functools.partial(torch._weight_int4pack_mm, x, packed.clone(), GROUP_SIZE, scales.clone())
        for _ in range(copies_to_rotate(rows * cols // 2))
    ]
    return time_calls(calls).median


@functools.cache
def humming(tokens: int, rows: int, cols: int) -> float | None:
    """PyPI's `humming-kernels` with 4-bit weights, if it is installed."""
    if importlib.util.find_spec("humming") is None:
        return None
    x = _activations(tokens, cols)
    return time_calls([functools.partial(layer, x) for layer in _humming_layers(rows, cols)]).median


@functools.lru_cache(maxsize=1)
def _humming_layers(rows: int, cols: int) -> list[torch.nn.Module]:
    layer_type = importlib.import_module("humming.layer").HummingLayer
    config = {"dtype": "int4", "group_size": GROUP_SIZE}
    layers = []
    for _ in range(copies_to_rotate(rows * cols // 2)):
        layer = layer_type(rows, cols, weight_config=config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(_activations(rows, cols))
        layer.transform()
        layers.append(layer)
    return layers
