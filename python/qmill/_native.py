"""Loads the compiled library (src/bindings) on first use, and names its devices."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_LIBRARY = "libqmill_ffi.so"


class OutOfMemoryError(RuntimeError):
    """A device has too little free memory. It remains usable."""


@functools.cache
def ffi() -> Any:
    """The `tvm_ffi` module. Importing it also imports Torch, where that is installed."""
    import tvm_ffi

    # KeyboardInterrupt passes through C++ when it is raised in a callback.
    for error in (OSError, OutOfMemoryError, KeyboardInterrupt):
        tvm_ffi.register_error(error)
    return tvm_ffi


def keep_torch_out() -> None:
    """Spares a process that has no use for Torch the seconds that its import takes."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        ffi()
    finally:
        del sys.modules["torch"]


@functools.cache
def library() -> Any:
    for folder in sys.modules["qmill"].__path__:
        if (path := Path(folder) / _LIBRARY).exists():
            return ffi().load_module(path)
    raise RuntimeError(f"qmill's {_LIBRARY} is not built: run `make` in the checkout")


class _NoKernels:
    def __init__(self) -> None:
        self.launches: list[tuple[Any, ...]] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self.launches.append(arguments)


_STAND_IN: ContextVar[_NoKernels | None] = ContextVar("stand_in", default=None)


def kernels() -> Any:
    """The library, for a call that does nothing but write an op's outputs."""
    return _STAND_IN.get() or library()


@contextlib.contextmanager
def without_kernels() -> Iterator[list[tuple[Any, ...]]]:
    """Ops make their outputs but leave them unwritten. Gives the arguments of what they skip."""
    stand_in = _NoKernels()
    token = _STAND_IN.set(stand_in)
    try:
        yield stand_in.launches
    finally:
        _STAND_IN.reset(token)


def resolve_device(device: object) -> str:
    """Turns "auto", "cpu", "cuda", "cuda:N" or a `torch.device` into "cpu" or "cuda:N"."""
    name = str(device)
    if name == "auto":
        if library().cuda_device_count():
            return "cuda:0"
        if problem := library().cuda_driver_problem():
            warnings.warn(f"running on the CPU: {problem}", RuntimeWarning, stacklevel=1)
        return "cpu"
    if name == "cuda":
        return "cuda:0"
    if not re.fullmatch(r"cpu|cuda:[0-9]{1,4}", name):
        raise ValueError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    return name


def resolve_devices(devices: object) -> tuple[str, list[str] | None]:
    """The first of a model's devices, such as "cuda:0,cuda:2", and the others.

    "auto" and "cuda" name no others, and so leave them to the engine.
    """
    if str(devices) in {"auto", "cuda"}:
        return resolve_device(devices), None
    first, *others = (resolve_device(name.strip()) for name in str(devices).split(","))
    return first, others
