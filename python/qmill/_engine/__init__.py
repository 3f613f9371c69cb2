"""The C++ engine, which runs requests on token ids."""

from qmill._engine.engine import Client, Engine, Stats
from qmill._engine.options import (
    ACTIVATION_TYPES,
    DEFAULT_CHUNK,
    DEFAULT_KEEP,
    KV_TYPES,
    PENALTIES,
    SPEC_TYPES,
    LoadOptions,
    Sampling,
)
from qmill._engine.request import Logprobs, Request, Update

__all__ = [
    "ACTIVATION_TYPES",
    "DEFAULT_CHUNK",
    "DEFAULT_KEEP",
    "KV_TYPES",
    "PENALTIES",
    "SPEC_TYPES",
    "Client",
    "Engine",
    "LoadOptions",
    "Logprobs",
    "Request",
    "Sampling",
    "Stats",
    "Update",
]
