"""Lets vLLM's layers call the module that the loader gives each of them as `layer.shard`."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase


class MatrixMethod(LinearMethodBase):
    """For linear layers, embeddings and the output head."""

    def create_weights(self, layer: nn.Module, *sizes: Any, **attributes: Any) -> None:
        layer.register_parameter("weight", None)  # Models tie their embeddings by this name.

    def apply(self, layer: nn.Module, x: Tensor, bias: None = None) -> Tensor:
        """A shard adds its own bias, so the loader has removed the layer's."""
        return layer.shard(x)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        return layer.shard.lookup(ids)


class ExpertsMethod(FusedMoEMethodBase):
    """vLLM routes the tokens, and sums the ranks' outputs."""

    def create_weights(self, layer: nn.Module, *sizes: Any, **attributes: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(
        self, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        return layer.shard(x, topk_ids, topk_weights)
