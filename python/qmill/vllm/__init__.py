"""A vLLM plugin: `vllm serve model.gguf --quantization qmill`."""

import functools
import importlib
from pathlib import Path
from typing import Any

__all__ = ["register"]

NAME = "qmill"
"""Of the quantization method and of the load format."""


def register() -> None:
    """vLLM's entry point, which it calls in each of its processes, whatever model they run.

    It therefore loads and registers nothing until an engine asks for this quantization. vLLM has no
    hook that runs before it reads a model's settings, so this wraps the method that does that.
    """
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def create_with_gguf(args: Any, *others: Any, **options: Any) -> Any:
        if args.quantization == NAME:
            from qmill.vllm._arguments import adopt

            importlib.import_module("qmill.vllm._plugin")
            adopt(args, Path(envs.VLLM_CACHE_ROOT) / NAME)
        return create_engine_config(args, *others, **options)

    EngineArgs.create_engine_config = create_with_gguf
