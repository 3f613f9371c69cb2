"""Importing this registers the quantization method and the load format with vLLM.

vLLM sends its workers a pickled `QmillConfig`, so they import this module too.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from qmill._hub import locate
from qmill.vllm import NAME
from qmill.vllm._loader import Loader
from qmill.vllm._methods import ExpertsMethod, MatrixMethod
from qmill.vllm._shards import Shards


@register_quantization_config(NAME)
class QmillConfig(QuantizationConfig):
    """It has no settings, because the file states each tensor's format."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QmillConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, ReplicatedLinear):  # A router, which GGUF files do not quantize.
            return UnquantizedLinearMethod()
        if isinstance(layer, LinearBase | VocabParallelEmbedding):
            return MatrixMethod()
        return ExpertsMethod(layer.moe_config) if isinstance(layer, RoutedExperts) else None


@register_model_loader(NAME)
class GgufLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> Path:
        return locate(model_config.model_weights, token=model_config.hf_token)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if model_config.quantization != NAME or not model_config.model_weights:
            raise ValueError(
                f"qmill cannot load {model_config.model}: it loads only the GGUF file that is "
                f"served with --quantization {NAME}, and no draft model"
            )
        shards = Shards(self.download_model(model_config), str(next(model.parameters()).device))
        Loader(model, shards, model_config.hf_config, QmillConfig()).load()
