"""Writes GPTQ and AWQ checkpoints."""

import numpy as np
import torch
from safetensors.numpy import save_file

from support.checkpoints import edit_json

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(codes, bits, order=slice(None)):
    """Packs the last axis into int32 words, lowest bits first."""
    fields = codes.reshape(len(codes), -1, 32 // bits)[..., order].astype(np.uint32)
    shifts = bits * np.arange(32 // bits, dtype=np.uint32)
    return np.ascontiguousarray((fields << shifts).sum(-1, dtype=np.uint32).view(np.int32))


def quantize(linear, layout, bits=4, group_size=64, order_seed=None):
    """Rounds a module's weight in place, and returns its tensors."""
    w = linear.weight.detach().numpy().T
    size = len(w) if group_size == -1 else group_size
    g_idx = np.arange(len(w), dtype=np.int32) // size
    if order_seed is not None:
        np.random.default_rng(order_seed).shuffle(g_idx)
    groups = [w[g_idx == g] for g in range(g_idx.max() + 1)]
    scales = np.stack([np.ptp(group, axis=0) / (2**bits - 1) for group in groups]).astype(
        np.float16
    )
    zeros = (-np.stack([group.min(0) for group in groups]) / scales).round().clip(1, 2**bits - 1)
    codes = (w / scales[g_idx] + zeros[g_idx]).round().clip(0, 2**bits - 1)
    linear.weight.data = torch.tensor((scales[g_idx] * (codes - zeros[g_idx])).T.copy())
    if layout == "gemm":
        qweight, qzeros = pack(codes, bits, AWQ_ORDER), pack(zeros, bits, AWQ_ORDER)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    qweight, qzeros = pack(codes.T, bits).T.copy(), pack(zeros - (layout == "gptq"), bits)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}


def save_quantized(model, folder, layout, options=lambda name: {}, edit=lambda tensors: None):
    """`options(name)` gives a projection's own settings, or None to leave it as it is."""
    model.save_pretrained(folder)
    tensors = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if "_proj" in name and options(name) is not None:
            del tensors[f"{name}.weight"]
            tensors.setdefault(f"{name}.bias", np.zeros(module.out_features, np.float16))
            for part, values in quantize(module, layout, **options(name)).items():
                tensors[f"{name}.{part}"] = values
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "awq", "version": layout, "zero_point": True}
    if layout != "gemm":
        method = {"quant_method": "gptq", "checkpoint_format": layout}
    edit_json(folder / "config.json", quantization_config=method | {"bits": 4, "group_size": 64})
