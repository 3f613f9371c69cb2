"""Rounds matrices to the layers of FP8, NVFP4 and compressed-tensors checkpoints.

Each function gives the layer's tensors by name, and the float64 values that those stand for.
"""

import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json, load_reference
from support.grouped_models import pack

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _peaks(w, block):
    """The largest magnitude in each block, and a function that spreads one value over each."""
    block = [size or whole for size, whole in zip(block, w.shape, strict=True)]
    peaks = torch.nn.functional.max_pool2d(w.abs()[None], block, ceil_mode=True)[0]
    rows, cols = (torch.arange(whole) // size for size, whole in zip(block, w.shape, strict=True))
    return peaks, lambda values: values.double()[rows][:, cols]


def fp8(w, block, name="weight_scale", dtype=torch.float32, shape=lambda scales: scales):
    peaks, spread = _peaks(w, block)
    scales = (peaks / 440).to(dtype)
    codes = (w / spread(scales)).float().to(E4M3)
    return {"weight": codes, name: shape(scales)}, codes.double() * spread(scales)


def nvfp4(w, tool):
    peaks, spread = _peaks(w, (1, 16))
    outer = peaks.max() / (6 * 448)
    groups = (peaks / 6 / outer).clamp(2**-9, 448).to(E4M3)
    sizes = ((w / spread(groups) / outer).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (w < 0)).to(torch.uint8)
    packed, values = codes[:, ::2] | codes[:, 1::2] << 4, w.sign() * E2M1[sizes] * spread(groups)
    if tool == "modelopt":
        return {"weight": packed, "weight_scale": groups, "weight_scale_2": outer}, values * outer
    tensors = {"weight_packed": packed, "weight_scale": groups}
    return tensors | {"weight_global_scale": 1 / outer[None]}, values / (1 / outer)


def integers(w, bits, group, symmetric=True, packed=True, ordered=False):
    order = torch.randperm(w.shape[1]) if ordered else torch.arange(w.shape[1])
    peaks, spread = _peaks(w[:, order], (1, group))
    half = 2 ** (bits - 1)
    scales = (peaks / (half - 1)).half()
    zeros = torch.randint(-1, 2, scales.shape) * (not symmetric)
    step, zero = (spread(each)[:, order.argsort()] for each in (scales, zeros))
    codes = (w / step + zero).round().clamp(-half, half - 1)
    tensors = {"weight": codes.to(torch.int8)}
    if not symmetric:
        tensors["weight_zero_point"] = zeros.to(torch.int8)
    if packed:
        tensors = {
            "weight_packed": torch.from_numpy(pack(codes.numpy() + half, bits)),
            "weight_shape": torch.tensor(w.shape),
        }
        if not symmetric:
            words = pack(zeros.numpy().T + half, bits).T.copy()
            tensors["weight_zero_point"] = torch.from_numpy(words)
    if ordered:
        tensors["weight_g_idx"] = (order.argsort() // group).int()
    return tensors | {"weight_scale": scales}, (codes - zero) * step


LAYERS = {
    "fp8-tensor": partial(fp8, block=(0, 0), shape=torch.squeeze),
    "fp8-row": partial(fp8, block=(1, 0), dtype=torch.bfloat16),
    "fp8-block": partial(fp8, block=(128, 128), name="weight_scale_inv"),
    "fp8-modelopt-block": partial(fp8, block=(128, 128), shape=lambda s: s[:, None, :, None]),
    "fp8-group": partial(fp8, block=(1, 128), dtype=torch.float16),
    "nvfp4-modelopt": partial(nvfp4, tool="modelopt"),
    "nvfp4-compressed": partial(nvfp4, tool="compressed"),
    "int4": partial(integers, bits=4, group=32),
    "int4-zeros": partial(integers, bits=4, group=64, symmetric=False),
    "int4-ordered": partial(integers, bits=4, group=64, ordered=True),
    "int8-zeros": partial(integers, bits=8, group=64, symmetric=False),
    "int8-bytes": partial(integers, bits=8, group=0, symmetric=False, packed=False),
    "int8-row": partial(integers, bits=8, group=0, packed=False),
}


def compressed_config(*weights, **settings):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": w} for i, w in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


def save_quantized(model, folder, config, layer_of, edit=lambda tensors: None):
    """Returns the model that the folder stands for. `layer_of(module)` is in `LAYERS`, or None."""
    model.save_pretrained(folder)
    rounded = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in rounded.items()}
    for name, w in list(tensors.items()):
        module = name.removesuffix(".weight")
        if w.ndim == 2 and ("_proj" in name or "_linear" in name) and (kind := layer_of(module)):
            parts, values = LAYERS[kind](tensors.pop(name))
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
            rounded[name] = values.float()
    (reference := folder / "reference").mkdir()
    shutil.copy(folder / "config.json", reference)
    save_file(rounded, reference / "model.safetensors", {"format": "pt"})
    edit(tensors)
    (folder / "model.safetensors").unlink()  # `rounded` may still map it.
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return load_reference(reference)
