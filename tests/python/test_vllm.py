"""The plugin inside vLLM. These tests need vLLM, and qmill's entry point installed beside it."""

import importlib.util
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import qmill
from support.blocks import row_error
from support.checkpoints import VOCAB, reference_logits
from support.families import TOLERANCE, assert_logprobs_match, family_model, random_ids
from support.gguf_files import convert_to_gguf, save_gguf_blocks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

# Nine products in a row each round their input to 8 bits, by 0.6%. This is four times their sum.
INT8_TOLERANCE = 4 * 9**0.5 * 0.006
LAYOUTS = [
    {},
    {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    {"tensor_parallel_size": 4},
    {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
]
FAMILIES = (
    "llama",
    "mistral",
    "ministral3",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
)


def save_model(path, family, format, **settings):
    """A file whose V and first up matrices have formats of their own, and the model in it."""
    model = family_model(family, **settings)

    def blocks_of(name, values):
        if values.ndim == 1 or "gate_inp" in name:
            return None
        own = "F32" if "attn_v" in name or name == "blk.0.ffn_up.weight" else format
        return own, gguf.quantize(values, gguf.GGMLQuantizationType[own])

    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("mlp.gate.weight"):
            kind = gguf.GGMLQuantizationType[format]
            values = parameter.detach().numpy()
            values[:] = gguf.dequantize(gguf.quantize(values, kind), kind)
    return save_gguf_blocks(model, path, blocks_of), model


@pytest.fixture(scope="module")
def real_gguf(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "smollm.gguf"
    return convert_to_gguf(smollm, path, "Q5_0", pre="smollm")


def on_the_gpu(path, **options):
    """With vLLM's default compilation and CUDA graphs, and little of the GPU's memory."""
    import vllm

    small = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 28, "max_num_seqs": 8}
    return vllm.LLM(str(path), quantization="qmill", max_model_len=512, **small, **options)


def greedy(**options):
    import vllm

    return vllm.SamplingParams(temperature=0, **options)


@pytest.fixture(autouse=True)
def private_vllm(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "vllm"))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # This process has used CUDA.
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_the_ranks_together_give_transformers_logits(tmp_path):
    models = [(family, "F16", {}) for family in FAMILIES] + [
        ("llama", "F16", {"tie_word_embeddings": True}),
        ("llama", "Q8_0", {"intermediate_size": 11 * 32}),
    ]
    cases, references = [], []
    for number, (family, format, settings) in enumerate(models):
        path, model = save_model(tmp_path / f"{number}.gguf", family, format, **settings)
        ids = random_ids(model, seed=0)
        cases.append((path, ids, hasattr(model.config, "num_experts_per_tok")))
        references.append(reference_logits(model, ids))
    file = tmp_path / "calls"
    file.write_bytes(pickle.dumps((LAYOUTS, cases)))
    command = [sys.executable, "-m", "support.vllm_ranks", file]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=1800)
    for layout, results in zip(LAYOUTS, pickle.loads(file.read_bytes()), strict=True):
        for model, logits, expected in zip(models, results, references, strict=True):
            tolerance = TOLERANCE if model[1] == "F16" else INT8_TOLERANCE
            assert row_error(logits, expected) < tolerance, (layout, model)


def test_the_plugin_does_nothing_until_it_is_asked_for():
    script = """
        import sys, vllm.plugins
        vllm.plugins.load_general_plugins()
        assert "qmill.vllm" in sys.modules
        assert not any(name.startswith(("qmill.vllm.", "qmill.torch")) for name in sys.modules)
        assert sys.modules["qmill._native"].library.cache_info().currsize == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compiled_graphs_give_transformers_log_probabilities(tmp_path, family):
    # With every expert in use, rounding cannot change which ones are.
    settings = {"num_experts_per_tok": 6} if family == "qwen3_moe" else {}
    path, model = save_model(tmp_path / "m.gguf", family, "Q8_0", **settings)
    llm = on_the_gpu(path, dtype="float16", skip_tokenizer_init=True)
    rng = np.random.default_rng(0)
    prompts = [{"prompt_token_ids": rng.integers(VOCAB, size=n).tolist()} for n in (1, 9, 70)]
    for result in llm.generate(prompts, greedy(max_tokens=10, logprobs=20, ignore_eos=True)):
        tokens, steps = result.outputs[0].token_ids, result.outputs[0].logprobs
        logprobs = [
            (step[token].logprob, [(id, entry.logprob) for id, entry in step.items()])
            for token, step in zip(tokens, steps, strict=True)
        ]
        logits = reference_logits(model, [*result.prompt_token_ids, *tokens[:-1]])[-10:]
        # Unlike the engine, vLLM rounds the residual and every product's output to 16 bits too.
        answer = SimpleNamespace(tokens=tokens, logprobs=logprobs)
        assert_logprobs_match(answer, logits, 2 * TOLERANCE)


@pytest.mark.gpu
def test_a_real_model_gives_the_engines_greedy_text(real_gguf):
    questions = ["What is the capital of France?", "Count from one to ten.", "Why is the sky blue?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    results = on_the_gpu(real_gguf, dtype="float16").chat(chats, greedy(max_tokens=32))
    with qmill.Model(real_gguf, "cuda") as model:
        expected = model.complete(chats, max_tokens=32)
    assert [result.outputs[0].text for result in results] == [answer.text for answer in expected]
