"""Fills a model that vLLM has built with this rank's share of a GGUF file."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from qmill.transformers._names import split_name
from qmill.vllm._methods import MatrixMethod
from qmill.vllm._shards import GatedLinear, Rank, Shards, Vocabulary


class _AlreadyApplied(nn.Module):
    """Takes the place of an activation that the product before it has fused."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


class Loader:
    """`config` is transformers', and `quantization` is the layers' `quant_config`."""

    def __init__(self, model: nn.Module, shards: Shards, config: Any, quantization: Any) -> None:
        self._model, self._shards = model, shards
        self._config, self._quantization = config, quantization
        self._vocabularies: dict[str, Vocabulary] = {}

    def load(self) -> None:
        layers = set()  # A pipeline's stage has only some of them.
        for name, module in list(self._model.named_modules()):
            if isinstance(module, VocabParallelEmbedding):
                self._load_vocabulary(name, module)
            elif isinstance(module, RoutedExperts):
                self._load_experts(name, module)
            elif isinstance(getattr(module, "quant_method", None), MatrixMethod):
                module.bias, module.shard = None, self._linear(name, module)
                layers.add(split_name(name)[0])
        for name, parameter in self._model.named_parameters():
            self._load_dense(name, parameter)
        self._shards.check_all_used(layers)

    def _load_vocabulary(self, name: str, layer: Any) -> None:
        if not isinstance(layer.quant_method, MatrixMethod):  # Some models ask for a dense one.
            sizes = layer.num_embeddings, layer.embedding_dim
            layer = VocabParallelEmbedding(*sizes, quant_config=self._quantization)
            self._model.set_submodule(name, layer)
        stem = "token_embd" if self._config.tie_word_embeddings else self._stem(name)
        if stem not in self._vocabularies:
            indices = layer.shard_indices
            own = slice(indices.org_vocab_start_index, indices.org_vocab_end_index)
            self._vocabularies[stem] = self._shards.vocabulary(
                stem, own, layer.num_embeddings_per_partition, layer.params_dtype
            )
        layer.weight, layer.shard = None, self._vocabularies[stem]

    def _load_experts(self, name: str, layer: Any) -> None:
        split = layer.moe_config.moe_parallel_config
        rank = Rank(split.tp_rank, split.tp_size)
        if split.use_ep:
            rank = Rank(split.ep_rank, split.ep_size)
        layer.shard = self._shards.experts(split_name(name)[0], rank, whole=split.use_ep)

    def _linear(self, name: str, layer: Any) -> nn.Module:
        (at, kind), rank = split_name(name), Rank(layer.tp_rank, layer.tp_size)
        if kind == "self_attn.qkv_proj":
            return self._shards.qkv(at, rank)
        if kind in ("self_attn.o_proj", "mlp.down_proj"):
            return self._shards.columns(self._stem(name), layer.input_size, rank)
        if kind != "mlp.gate_up_proj":
            raise RuntimeError(f"this version of vLLM has the unknown layer {name}")
        activation = "gelu_tanh" if self._config.model_type.startswith("gemma") else "silu"
        shard = self._shards.gate_up(at, rank, activation)
        if isinstance(shard, GatedLinear):
            slot = name.replace("gate_up_proj", "act_fn")
            self._model.set_submodule(slot, _AlreadyApplied(), strict=True)
        return shard

    @torch.no_grad()
    def _load_dense(self, name: str, parameter: nn.Parameter) -> None:
        """Of a norm or a router. Every rank holds those whole."""
        module, _, attribute = name.rpartition(".")
        stem = self._stem(module)
        values = self._shards.tensors.floats(f"{stem}.{attribute}", parameter.shape)
        parameter.copy_(values - self._shards.names.offset(stem))

    def _stem(self, module: str) -> str:
        if stem := self._shards.names.stem(module.replace("block_sparse_moe", "mlp")):
            return stem
        raise RuntimeError(f"this version of vLLM has the unknown layer {module}")
