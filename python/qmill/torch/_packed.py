"""How a module holds a `qmill.Weight`, and how that moves and is saved."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qmill._named_tensors import NamedFormat
from qmill._ops.torch_library import op_for
from qmill._weight import Weight, _as_int32, _Format, _Grouped
from qmill.torch._tensor_like import TensorLike

_DENSE_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

_Place = tuple[dict[str, Tensor], str]
"""A layer's buffers, and the name of one of them."""
_UNHELD = ""
"""The name in the one place of a weight that no layer holds."""


class PackedWeight(TensorLike):
    """A weight whose bytes are a buffer of its layer, so that whatever moves buffers moves them.

    The CPU and a GPU lay those bytes out differently. They are rearranged on their way to a GPU,
    but on the CPU only once they are used there, so offloading costs a plain copy.
    """

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.shape = torch.Size(weight.shape)
        self._places: list[_Place] = [({}, _UNHELD)]
        """Where the bytes are listed. A tied weight has a place in each of its layers."""
        self._take(weight)

    @property
    def packed(self) -> Tensor:
        buffers, key = self._places[0]
        return buffers[key]

    @packed.setter
    def packed(self, packed: Tensor) -> None:
        for buffers, key in self._places:
            buffers[key] = packed

    def list_in(self, buffers: dict[str, Tensor], key: str) -> None:
        """Makes the bytes one of a layer's `buffers`."""
        buffers[key] = self.packed
        self._places = [*(place for place in self._places if place[1] != _UNHELD), (buffers, key)]

    def unlist_from(self, buffers: dict[str, Tensor], key: str) -> None:
        others = [place for place in self._places if place[0] is not buffers or place[1] != key]
        packed = self.packed
        self._places = others or [({}, _UNHELD)]
        self.packed = packed
        del buffers[key]

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def operands(self) -> tuple[Tensor, list[int]]:
        """The weight as the library takes it."""
        packed = self.packed
        if packed.is_cuda != self._for_cuda and not packed.is_meta:
            self._repack()
            packed = self.packed
        return packed, self._descriptor

    def operand(self) -> Weight:
        return Weight._over(*self.operands())

    def dequantize(self) -> Tensor:
        if self.ndim == 3:
            return torch.from_numpy(self._weight().to_numpy()).to(self.device, self.dtype)
        rows = torch.arange(self.shape[0], dtype=torch.int32, device=self.device)
        return op_for("gather_rows", rows)(self.operand(), rows).to(self.dtype)

    def stored(self) -> dict[str, Tensor]:
        """The tensors of the weight's standard format, on the CPU."""
        weight = self._weight()
        blocks = isinstance(self._kind, _Format)
        arrays = {"weight": weight.to_gguf()} if blocks else weight.to_tensors()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def stored_names(self, offered: Container[str]) -> list[str]:
        """Those that `restore` needs. GPTQ's g_idx also counts wherever it is `offered`."""
        if isinstance(self._kind, _Format):
            return ["weight"]
        optional = ["g_idx"] if self.format.startswith("GPTQ") and "g_idx" in offered else []
        return list(dict.fromkeys([*self._kind.tensors, *optional]))

    def restore(self, tensors: dict[str, Any], device: torch.device) -> None:
        """The inverse of `stored`. A dense matrix is taken as it is, without quantizing it."""
        kind = self._kind
        if isinstance(kind, _Grouped):
            if "g_idx" in tensors:
                tensors = tensors | {"g_idx": _as_int32("g_idx", tensors["g_idx"])}
            weight = Weight._from_grouped(
                kind.name, tensors, kind.bits, kind.group_size, str(device)
            )
        elif isinstance(kind, NamedFormat):
            weight = Weight._from_named(tensors, kind.block_size, str(device), kind.name)
        elif dense := _DENSE_FORMATS.get(tensors["weight"].dtype):
            values = tensors["weight"].detach().contiguous()
            weight = Weight.from_gguf(values.view(torch.uint8), dense, str(device))
        else:
            weight = Weight.from_gguf(tensors["weight"], self.format, str(device))
        if weight.shape != self.shape:
            raise ValueError(
                f"the tensors give {weight.shape}, and the module has {tuple(self.shape)}"
            )
        self._take(weight)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={tuple(self.shape)}"

    def _take(self, weight: Weight) -> None:
        packed = weight._tensor
        with torch.inference_mode(False):
            self.packed = packed.clone()  # Torch's allocator then accounts for it.
        self._descriptor = list(weight._descriptor)
        self._kind, self.format = weight._format, weight.format
        self._for_cuda = packed.is_cuda

    def _weight(self) -> Weight:
        """On a device of the kind that the bytes are laid out for."""
        packed = self.packed
        if packed.is_meta:
            raise ValueError("a weight on the meta device has no values")
        if packed.is_cuda != self._for_cuda:
            packed = packed.cuda() if self._for_cuda else packed.cpu()
        return Weight._over(packed, self._descriptor, self._kind)

    @torch.compiler.disable
    def _repack(self) -> None:
        self.restore(self.stored(), self.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> PackedWeight:
        target = fn(self.packed[:0])
        if target.dtype != torch.uint8:  # `Module.type` converts even integers.
            self.packed = self.packed.to(target.device)
        elif target.is_cuda and not self._for_cuda and not self.packed.is_meta:
            self.restore(self.stored(), target.device)
        else:
            self.packed = fn(self.packed)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, too, holds the standard format: layouts may change between releases."""
        state: dict[str, Any] = super().__getstate__()
        del state["_places"]
        # The empty tensor records the device, in a way that `map_location` can change.
        return state | {"_buffers": {"packed": self.packed.new_empty(0)}, "_stored": self.stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_stored"})
        self._places = [({}, _UNHELD)]
        self.restore(state["_stored"], self._buffers.pop("packed").device)


class QuantizedModule(nn.Module):
    """Holds `PackedWeight` attributes, and saves and loads them in their standard formats.

    They are not among its submodules, where a pattern for layers such as PEFT's `.*q_proj.*` would
    match them too. In a state dict, `weight` has the format's own names. Any other attribute's name
    comes before them.
    """

    def __init__(self) -> None:
        nn.Module.__init__(self)  # Not that of `nn.Linear`, say, which makes a dense weight.

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(old := vars(self).get(name), PackedWeight):
            if isinstance(value, Tensor):
                raise TypeError(
                    "a quantized weight cannot be changed by assigning a tensor: use "
                    "load_state_dict, or PeftModel.from_pretrained for an adapter that holds whole "
                    "matrices"
                )
            old.unlist_from(self._buffers, _buffer_name(name))
        if isinstance(value, PackedWeight):
            self.register_buffer(_buffer_name(name), None, persistent=False)
            value.list_in(self._buffers, _buffer_name(name))
            self.__dict__[name] = value  # `Module.__setattr__` would make it a submodule.
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the weights among the submodules, and their bytes only within them."""
        weights = self._quantized_weights()
        hidden = {*weights, *map(_buffer_name, weights)}
        state = {key: value for key, value in super().__getstate__().items() if key not in hidden}
        buffers = {key: value for key, value in self._buffers.items() if key not in hidden}
        return state | {"_buffers": buffers, "_modules": self._modules | weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, child in list(self._modules.items()):
            if isinstance(child, PackedWeight):
                setattr(self, name, self._modules.pop(name))

    def _replicate_for_data_parallel(self) -> Any:
        """A replica's weights read its own buffers, which `nn.DataParallel` then fills."""
        replica = super()._replicate_for_data_parallel()
        for name, weight in self._quantized_weights().items():
            own = vars(replica)[name] = weight._replicate_for_data_parallel()
            own._places = [(replica._buffers, _buffer_name(name))]
        return replica

    def _quantized_weights(self) -> dict[str, PackedWeight]:
        return {name: w for name, w in vars(self).items() if isinstance(w, PackedWeight)}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weight}" for name, weight in self._quantized_weights().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weights = self._quantized_weights().values()
        for weight in weights:
            weight.dtype = fn(torch.empty(0, dtype=weight.dtype, device="cpu")).dtype
            weight._apply(fn)
        return super()._apply(
            lambda tensor: tensor if any(tensor is w.packed for w in weights) else fn(tensor),
            recurse,
        )

    def _weights(self, prefix: str) -> Iterator[tuple[str, PackedWeight]]:
        """Each weight, after the start of its keys in a state dict."""
        for name, weight in self._quantized_weights().items():
            yield (prefix if name == "weight" else f"{prefix}{name}_"), weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for start, weight in self._weights(prefix):
            destination.update({start + name: value for name, value in weight.stored().items()})
        # Some formats, such as Q4_0 and Q4_K, store a matrix in tensors of the same shapes.
        if metadata := getattr(destination, "_metadata", {}).get(prefix[:-1]):
            metadata["formats"] = {start: weight.format for start, weight in self._weights("")}
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        for start, weight in self._weights(prefix):
            names = weight.stored_names([key.removeprefix(start) for key in rest])
            missing_keys += [start + name for name in names if start + name not in rest]
            found = {name: rest.pop(start + name) for name in names if start + name in rest}
            if len(found) < len(names):
                continue
            first = found["weight" if "weight" in names else names[0]]
            saved = local_metadata.get("formats", {}).get(start.removeprefix(prefix), weight.format)
            try:
                if saved != weight.format and first.dtype not in _DENSE_FORMATS:
                    raise ValueError(f"it was saved as {saved}, and the module has {weight.format}")
                weight.restore(found, first.device if weight.is_meta else weight.device)
            except ValueError as error:
                error_msgs.append(f"cannot load {start}{names[0]}: {error}")
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _buffer_name(weight_name: str) -> str:
    return f"{weight_name}_bytes"
