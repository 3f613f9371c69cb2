"""Writes a GGUF file's settings and vocabulary as the Hugging Face folders that vLLM reads."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.processors import TemplateProcessing
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import qmill
from qmill._checkpoint import read_decoder
from qmill._text import load_tokenizer
from qmill.transformers._config import config_of
from qmill.transformers._tensors import Tensors
from qmill.vllm import NAME

_ARCHITECTURES = ("llama", "mistral3", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3")
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read_config(path: Path) -> Any:
    """transformers' configuration, with what vLLM needs beyond it."""
    decoder, checkpoint = read_decoder(path)
    if (architecture := checkpoint.metadata["general.architecture"]) not in _ARCHITECTURES:
        raise ValueError(
            f"{path} has the architecture {architecture}, and qmill's vLLM plugin runs only "
            f"{', '.join(_ARCHITECTURES)}: use `qmill serve`"
        )
    config = config_of(path, decoder, checkpoint)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    _complete_rope(config, Tensors(path, checkpoint, "cpu"))
    if decoder.query_beta:
        config.llama_4_scaling = {
            "beta": decoder.query_beta,
            "original_max_position_embeddings": decoder.query_interval,
        }
    # vLLM caches compiled graphs by a model's settings, and ours hold each weight's format.
    formats = [qmill.__version__, *((tensor.name, tensor.type) for tensor in checkpoint.tensors)]
    config.quantization_config = {"quant_method": NAME, "formats": _digest(formats)}
    return config


def _complete_rope(config: Any, tensors: Tensors) -> None:
    rope = config.rope_parameters
    if "rope_freqs.weight" in tensors.unused:
        # vLLM takes no table of divisors, so this recovers the settings that Llama 3's came from.
        pairs = config.head_dim // 2
        divisors = tensors.floats("rope_freqs.weight", (pairs,)).numpy()
        config.rope_parameters = rope | _LLAMA3_ROPE | {"factor": float(divisors.max())}
        if rope.get("rope_type") != "default" or not np.allclose(
            ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy() * divisors,
            rope["rope_theta"] ** -(np.arange(pairs) / pairs),
            rtol=1e-4,
            atol=0,
        ):
            raise ValueError(
                f"{tensors.path}: rope_freqs.weight is not Llama 3's scaling, and vLLM has no "
                "setting for it: use `qmill serve`"
            )
    elif "attention_factor" in rope or "mscale" in rope:
        # vLLM 0.26 reads YaRN's amplitude from the last two keys, and ignores transformers' own.
        amplitude = ROPE_INIT_FUNCTIONS["yarn"](config)[1]
        rope.update(attention_factor=amplitude, attn_factor=amplitude, apply_yarn_scaling=False)


def save_config(config: Any, root: Path) -> Path:
    return _save(root, {"config.json": config.to_json_string()})


def save_tokenizer(path: Path, root: Path) -> Path:
    tokenizer = load_tokenizer(path)
    backend, names = tokenizer.backend, tokenizer.token_names
    templates = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    start = ""
    if tokenizer.bos_id is not None:
        start = names["bos_token"]
        backend.post_processor = TemplateProcessing(
            single="bos $A",
            special_tokens=[{"id": "bos", "ids": [tokenizer.bos_id], "tokens": [start]}],
        )
    # vLLM leaves a conversation's BOS to the template, and not every template writes one.
    listed = [
        {"name": name, "template": text if start in text or "bos_token" in text else start + text}
        for name, text in templates.items()
        if text
    ]
    settings = {**names, "tokenizer_class": "TokenizersBackend", "chat_template": listed or None}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return _save(root, files)


def _save(root: Path, files: dict[str, str]) -> Path:
    """A folder that is named after its contents, so that servers may share `root`."""
    folder = root / _digest(files)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        partial = folder / f"{name}.{os.urandom(8).hex()}"
        partial.write_text(text, encoding="utf-8")
        partial.replace(folder / name)
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
