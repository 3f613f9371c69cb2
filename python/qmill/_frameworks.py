"""What an op needs from the framework that its input came from."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt

from qmill._native import ffi, library

Tensor = Any
"""A NumPy array, a Torch tensor, or anything else with `__dlpack__`."""

DType = Annotated[Any, "dtype"]
"""A type of the input's framework, or its name."""

_HOST_MEMORY = (1, 3)
"""DLPack's device types for ordinary and for pinned memory."""


class Framework:
    """Any framework with DLPack. Its outputs lie in qmill's memory."""

    def export(self, x: Tensor) -> object:
        """`x` as the library takes it, without a copy."""
        try:
            # Only DLPack 1 can describe read-only memory, such as a mapped file.
            capsule = x.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = x.__dlpack__()
        return ffi().from_dlpack(capsule)

    def rows(self, x: Tensor) -> Tensor:
        """`x`, or a copy if its rows are not contiguous and evenly spaced."""
        copy = getattr(_package_of(x), "ascontiguousarray", None)
        return copy(x) if copy else x

    def strided(self, x: Tensor) -> Tensor:
        """`x`, or a copy if its last axis has gaps."""
        return self.rows(x)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType | None) -> Tensor:
        """An output on `like`'s device, with `like`'s type if `dtype` is None."""
        source = ffi().from_dlpack(self.export(like))
        name = source.dtype if dtype is None else ffi().dtype(_dtype_name(dtype))
        return library().allocate(shape, name, source.device)

    def result(self, like: Tensor, y: Tensor) -> Tensor:
        """What `empty` gave, now written, as a tensor of `like`'s kind."""
        convert = getattr(_package_of(like), "from_dlpack", None)
        return convert(y) if convert else y

    def on_gpu(self, x: Tensor) -> bool:
        return bool(x.__dlpack_device__()[0] not in _HOST_MEMORY)

    def to_host(self, x: Tensor) -> npt.NDArray[Any]:
        return np.from_dlpack(x, device="cpu") if self.on_gpu(x) else np.from_dlpack(x)


class _NumPy(Framework):
    def export(self, x: Tensor) -> object:
        try:
            return super().export(x)
        except BufferError as error:
            raise ValueError(f"cannot use an array of type {x.dtype}: {error}") from None

    def rows(self, x: Tensor) -> Tensor:
        return np.require(x, requirements=["C", "A", "E"])

    def strided(self, x: Tensor) -> Tensor:
        in_place = x.strides[-1:] == (x.itemsize,) and min(x.strides) >= 0 and x.flags.aligned
        return x if in_place else self.rows(x)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType | None) -> Tensor:
        try:
            dtype = like.dtype if dtype is None else np.dtype(dtype)
        except TypeError:
            raise ValueError(f"{dtype!r} is not a type of NumPy's") from None
        return np.empty(shape, dtype)

    def result(self, like: Tensor, y: Tensor) -> Tensor:
        return y

    def to_host(self, x: Tensor) -> npt.NDArray[Any]:
        return np.asarray(x)


class _Torch(Framework):
    def export(self, x: Tensor) -> object:
        if x.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ValueError("qmill's ops have no gradient: use torch.no_grad() or detach()")
        return x  # As itself, it brings the current stream and Torch's allocator.

    def rows(self, x: Tensor) -> Tensor:
        if x.is_contiguous() and x.ndim <= 3:
            return x
        x = x.reshape(-1, x.shape[-1])
        return x if x.stride(1) == 1 and x.stride(0) >= x.shape[1] else x.contiguous()

    def strided(self, x: Tensor) -> Tensor:
        return x if x.ndim == 0 or x.stride(-1) == 1 else x.contiguous()

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType | None) -> Tensor:
        # Torch parses a shape faster as a keyword.
        return like.new_empty(size=shape, dtype=None if dtype is None else torch_dtype(dtype))

    def on_gpu(self, x: Tensor) -> bool:
        return bool(x.is_cuda)

    def result(self, like: Tensor, y: Tensor) -> Tensor:
        return y

    def to_host(self, x: Tensor) -> npt.NDArray[Any]:
        torch = sys.modules["torch"]
        x = x.detach().cpu()
        if x.dtype == torch.float8_e4m3fn:
            return np.asarray(x.view(torch.uint8))
        if x.is_floating_point() and x.element_size() == 1:
            raise ValueError(f"a tensor is {x.dtype}, and qmill's FP8 is float8_e4m3fn")
        return np.asarray(x.float() if x.dtype == torch.bfloat16 else x)


_BY_TYPE: dict[type, Framework] = {}
"""The framework of each type seen so far. An eager call asks for it once for each tensor."""


def framework_of(name: str, x: Tensor) -> Framework:
    """`name` is the argument, for the error."""
    try:
        return _BY_TYPE[type(x)]
    except KeyError:
        pass
    return _BY_TYPE.setdefault(type(x), _find_framework(name, x))


def _find_framework(name: str, x: Tensor) -> Framework:
    if isinstance(x, np.ndarray):
        return _NumPy()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        return _Torch()
    if hasattr(x, "__dlpack__"):
        return Framework()
    raise ValueError(f"{name} is a {type(x).__name__}, not a NumPy, Torch or DLPack tensor")


def export(name: str, x: Tensor) -> object:
    """An argument as the library takes it. None, for one that is absent, stays None."""
    return None if x is None else framework_of(name, x).export(x)


def export_input(name: str, x: Tensor) -> object:
    """A required argument that the library reads, copied if its last axis has gaps."""
    framework = framework_of(name, x)
    return framework.export(framework.strided(x))


def export_strided(name: str, x: Tensor | None) -> object:
    """As `export_input`, for an argument that may be absent."""
    return None if x is None else export_input(name, x)


def export_named(op: str, **tensors: Tensor | None) -> dict[str, object]:
    """`export_input` for those of an op's optional inputs that are given, as a record's fields."""
    return {name: export_input(f"{op}: {name}", x) for name, x in tensors.items() if x is not None}


def export_required(op: str, **tensors: Tensor) -> dict[str, object]:
    """As `export_named`, for inputs that cannot be None."""
    return {name: export_input(f"{op}: {name}", x) for name, x in tensors.items()}


def export_output(name: str, x: Tensor) -> object:
    """An argument that the library writes."""
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return framework_of(name, x).export(x)


def torch_dtype(dtype: DType) -> Any:
    torch = sys.modules["torch"]
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{dtype!r} is not a type of Torch's")
    return found


def torch_view(memory: Any) -> Any:
    """What `torch.compile` takes for qmill's own `memory`, where Torch can see that."""
    torch = sys.modules.get("torch")
    if torch is None or (memory.device.type != "cpu" and not torch.cuda.is_available()):
        return None
    with torch.inference_mode(False):  # It outlives the mode that it was made in.
        return torch.from_dlpack(memory)


def _package_of(x: Tensor) -> object:
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    return sys.modules[type(x).__module__.partition(".")[0]]


def _dtype_name(dtype: DType | None) -> str:
    return str(getattr(dtype, "__name__", dtype))
