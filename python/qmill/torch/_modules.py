"""Modules whose weights stay quantized."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qmill._frameworks import framework_of
from qmill._native import library, resolve_device
from qmill._ops.torch_library import OPS, needs_dispatch, op_for
from qmill._records import records
from qmill._weight import Weight
from qmill.torch._autocast import autocast
from qmill.torch._packed import PackedWeight, QuantizedModule

_TORCH = framework_of("x", torch.empty(0, device="cpu"))


class _Biased(QuantizedModule):
    """Its biases are buffers that stay in float32, because they are added to float32 sums."""

    def _biases(self) -> dict[str, Tensor]:
        return {n: b for n, b in self._buffers.items() if n.endswith("bias") and b is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self._biases()
        super()._apply(fn, recurse)
        for name, bias in self._biases().items():
            if bias.dtype != torch.float32:
                self._buffers[name] = before[name].to(bias.device)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        for name, bias in self._biases().items():  # `assign=True` keeps the saved type.
            self._buffers[name] = bias.float()


class Linear(_Biased, nn.Linear):
    """`nn.Linear` for inference, on a quantized weight.

    The output has the input's type, or that of `torch.autocast`.
    """

    bias: Tensor | None

    def __init__(self, weight: Weight | PackedWeight, bias: Any = None) -> None:
        super().__init__()
        self.weight = _held("weight", weight, "N", "K")
        self.out_features, self.in_features = self.weight.shape
        if bias is not None:
            bias = torch.asarray(bias, copy=True, requires_grad=False)
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias has shape {list(bias.shape)}, not [{self.out_features}]")
            bias = bias.to(self.weight.device, torch.float32)
        self.register_buffer("bias", bias)

    @classmethod
    def from_gguf(cls, blocks: Any, format: str, bias: Any = None, device: Any = None) -> Linear:
        """From uint8 [out_features, row_bytes], by default on the device of `blocks`."""
        return cls(Weight.from_gguf(blocks, format, _device(device, blocks)), bias)

    @classmethod
    def from_gptq(cls, qweight: Any, *args: Any, bias: Any = None, **options: Any) -> Linear:
        """Takes the arguments of `Weight.from_gptq`. The default device is that of `qweight`."""
        options["device"] = _device(options.get("device"), qweight)
        return cls(Weight.from_gptq(qweight, *args, **options), bias)

    @classmethod
    def from_awq(cls, qweight: Any, *args: Any, bias: Any = None, **options: Any) -> Linear:
        """Takes the arguments of `Weight.from_awq`. The default device is that of `qweight`."""
        options["device"] = _device(options.get("device"), qweight)
        return cls(Weight.from_awq(qweight, *args, **options), bias)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], *args: Any, **options: Any) -> Linear:
        """Takes the arguments of `Weight.from_tensors`, whose `tensors` may here have a "bias"."""
        rest = {name: tensor for name, tensor in tensors.items() if name != "bias"}
        codes = rest.get("weight", rest.get("weight_packed"))
        options["device"] = _device(options.get("device"), codes)
        return cls(Weight.from_tensors(rest, *args, **options), tensors.get("bias"))

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str = "Q8_0", device: Any = None) -> Linear:
        """Quantizes `linear`, by default on its own device."""
        dense = linear.weight.dequantize() if isinstance(linear, Linear) else linear.weight
        weight = Weight.quantize(dense, format, _device(device, dense))
        return cls(weight, linear.bias).to(dense.dtype)  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        packed, descriptor = self.weight.operands()
        bias = self._buffers["bias"]
        unusual = needs_dispatch(x) or packed.is_meta
        if unusual or not (shape := [*x.shape]) or shape[-1] != self.in_features:
            return OPS["matmul"](x, Weight._over(packed, descriptor), bias=bias)
        shape[-1] = self.out_features
        y = x.new_empty(*shape)  # The fastest of the ways to pass a shape.
        w = (packed, *descriptor)  # A `records.Weight`, without the time that naming it takes.
        library().matmul(records.MatmulCall(x=_TORCH.rows(x), w=w, out=y, bias=bias))
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Embedding(QuantizedModule, nn.Embedding):
    """`nn.Embedding` on a quantized weight, times any `scale`."""

    padding_idx = max_norm = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(
        self, weight: Weight | PackedWeight, dtype: torch.dtype, scale: float | None = None
    ) -> None:
        super().__init__()
        self.weight = _held("weight", weight, "N", "K")
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.weight.dtype, self.scale = dtype, scale
        # `to` converts this as it does any float tensor.
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def embed_scale(self) -> float | None:
        """Under this name, PEFT finds what to scale an adapter's rows by."""
        return self.scale

    def forward(self, ids: Tensor) -> Tensor:
        # Torch's own lookup narrows the ids, and refuses a wrong one without waiting for a GPU.
        numbers = torch.arange(self.num_embeddings, dtype=torch.int32, device=ids.device)
        ids = nn.functional.embedding(ids, numbers[:, None])[..., 0]
        gather = op_for("gather_rows", ids, self.weight.packed)
        rows = gather(self.weight.operand(), ids, out_dtype=self.like.dtype)
        return rows if self.scale is None else rows * self.scale


class Experts(_Biased):
    """`qmill.expert_feed_forward`, called as transformers calls a block's experts.

    `swiglu` and `biases` hold that function's options, by name.
    """

    swiglu: Mapping[str, float] = {}

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        activation: str = "silu",
        swiglu: Mapping[str, float] = {},
        biases: Mapping[str, Tensor] = {},
    ) -> None:
        super().__init__()
        self.gate_up = _held("gate_up", gate_up, "E", "2 F", "K")
        self.down = _held("down", down, "E", "K", "F")
        self.activation, self.swiglu = activation, dict(swiglu)
        for name, bias in biases.items():
            self.register_buffer(name, bias)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        operands = (self.gate_up.operand(), self.down.operand(), weights.float(), ids.int())
        feed_forward = op_for("expert_feed_forward", x, weights, self.down.packed)
        return feed_forward(
            x, *operands, activation=self.activation, **self.swiglu, **self._biases()
        )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # PEFT finds no parameter to adapt here, and would drop these tensors without an error.
        if any(key.startswith(prefix) and ".lora_" in key for key in state_dict):
            raise ValueError(f"{prefix[:-1]}: quantized experts cannot take an adapter")
        super()._load_from_state_dict(state_dict, prefix, *args)


def _held(name: str, weight: object, *axes: str) -> PackedWeight:
    if not isinstance(weight, Weight | PackedWeight) or len(weight.shape) != len(axes):
        found = repr(weight) if isinstance(weight, Weight) else f"a {type(weight).__name__}"
        raise ValueError(f"{name} is {found}, and must be a qmill.Weight [{', '.join(axes)}]")
    return weight if isinstance(weight, PackedWeight) else PackedWeight(weight)


def _device(device: object, source: object) -> str:
    return torch_device(getattr(source, "device", "cpu") if device is None else device)


def torch_device(device: object) -> str:
    """`resolve_device` by Torch's rules: a number names a GPU, and "cuda" the current one."""
    name = f"cuda:{device}" if type(device) is int else str(device)
    if name == "auto" and not torch.cuda.is_available():
        return "cpu"
    resolved = resolve_device(name)
    if name in ("auto", "cuda") and resolved != "cpu" and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return resolved
