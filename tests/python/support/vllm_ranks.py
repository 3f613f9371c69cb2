"""Runs vLLM's own models and collectives on the CPU, with a process for each rank.

python -m support.vllm_ranks FILE replaces the pickled arguments of `run` in FILE with its result.
vLLM's usual wheel has no CPU kernels, so plain Torch stands in for its attention and routing.
"""

# ruff: noqa: E402 (the platform must be chosen before vLLM's other modules are imported)

import functools
import multiprocessing
import pickle
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = lambda *_: None  # It asks for the CPU wheel's libraries.
vllm.platforms.current_platform = CpuPlatform()

from vllm import _custom_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.sequence import IntermediateTensors


def _attend(layer, q, k, v, **_):
    """One sequence, from its start."""
    q, k, v = (x.reshape(len(x), -1, layer.head_size).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * layer.impl.scale
    if cap := layer.impl.logits_soft_cap:
        scores = cap * torch.tanh(scores / cap)
    positions = torch.arange(q.shape[1])
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (layer.sliding_window or len(positions)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1).flatten(1)


def _route(weights, ids, _, logits, renormalize, **__):
    best, chosen = logits.softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def _multiply_in_torch(layer, **_):
    layer.cpu_linear = torch.nn.functional.linear


torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None  # Looked up, and never called.
Attention.forward = _attend
_custom_ops.topk_softmax = _route
utils.dispatch_cpu_unquantized_gemm = _multiply_in_torch
registry._run_in_subprocess = lambda inspect: inspect()  # That would import vLLM for each family.


def _engine_config(path, options):
    """Pickled, as a worker receives it."""
    args = EngineArgs(
        model=str(path),
        quantization="qmill",
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        **options,
    )
    return pickle.dumps(args.create_engine_config())


def _as_rank(cases, store, rank):
    """The rank, and for each pair of an `_engine_config` and token ids, any logits that it gets."""
    torch.set_num_threads(1)
    results = []
    for pickled, ids in cases:
        config = pickle.loads(pickled)
        sizes = config.parallel_config
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(
                sizes.world_size, rank, store.as_uri(), rank, "gloo"
            )
            distributed.initialize_model_parallel(
                sizes.tensor_parallel_size, sizes.pipeline_parallel_size
            )
            results.append(_logits(get_model(vllm_config=config), config, torch.tensor(ids)))
            distributed.destroy_model_parallel()
    return rank, results


@torch.inference_mode()
def _logits(model, config, ids):
    stages = distributed.get_pp_group()
    before = None if stages.is_first_rank else IntermediateTensors(stages.recv_tensor_dict())
    with set_forward_context(None, config):
        out = model(ids, torch.arange(len(ids)), before)
    if not stages.is_last_rank:
        stages.send_tensor_dict(out.tensors)
        return None
    logits = model.compute_logits(out)
    return None if logits is None else logits.numpy()


def run(layouts, cases):
    """For each dict of vLLM's options in `layouts`, the logits of each (file, ids, has experts).

    This process never uses the plugin, so the workers must find it from what they are sent.
    """
    results, fork = [], multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as front_end:
        for layout in layouts:
            work = []
            for path, ids, has_experts in cases:
                options = layout if has_experts else layout | {"enable_expert_parallel": False}
                work.append((front_end.submit(_engine_config, path, options).result(), ids))
            tensor = layout.get("tensor_parallel_size", 1)
            ranks = tensor * layout.get("pipeline_parallel_size", 1)
            # The first error ends the pool, whose other ranks would wait for ever.
            with tempfile.TemporaryDirectory() as folder, fork.Pool(ranks) as pool:
                as_rank = functools.partial(_as_rank, work, Path(folder) / "store")
                results.append(dict(pool.imap_unordered(as_rank, range(ranks)))[ranks - tensor])
    return results


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(run(*pickle.loads(file.read_bytes()))))
