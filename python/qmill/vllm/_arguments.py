"""Rewrites vLLM's `EngineArgs` so that they describe a GGUF file."""

from pathlib import Path
from typing import Any

from qmill._hub import locate
from qmill.vllm import NAME
from qmill.vllm._folders import read_config, save_config, save_tokenizer

_UNSUPPORTED = ("enable_lora", "cpu_offload_gb", "offload_group_size", "revision", "download_dir")


def adopt(args: Any, cache: Path) -> None:
    """`model` becomes a folder in `cache`, and `model_weights` names the file for the loader."""
    for name in _UNSUPPORTED:
        if getattr(args, name):
            raise ValueError(f"qmill's vLLM plugin does not support {name}")
    if args.load_format not in ("auto", NAME):
        raise ValueError(f"load_format is {args.load_format}, and qmill reads the file itself")
    source = args.model_weights or args.model  # The same arguments may make a second engine.
    path = locate(source, token=args.hf_token)
    if path.is_dir():
        raise ValueError(f"{source} is not a GGUF file, and qmill's vLLM plugin loads only those")
    config = read_config(path)
    if args.data_parallel_size > 1 and hasattr(config, "num_experts_per_tok"):
        raise ValueError(
            f"{source} has experts, which qmill's vLLM plugin cannot spread over data-parallel "
            "ranks: use tensor or pipeline parallelism, or separate servers"
        )
    if args.tokenizer in (None, source) and not args.skip_tokenizer_init:
        args.tokenizer = str(save_tokenizer(path, cache))
    args.served_model_name = args.served_model_name or [source]
    args.model, args.model_weights = str(save_config(config, cache)), source
    args.load_format = NAME
