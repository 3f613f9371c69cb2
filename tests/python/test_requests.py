"""Each kind of state under batching, preemption and cache hits, against transformers."""

import numpy as np
import pytest

from qmill._engine import Engine, LoadOptions, Request, Sampling
from support.blocks import row_error
from support.checkpoints import VOCAB, reference_logits
from support.families import FAMILIES, TOLERANCE, assert_logprobs_match, family_model, random_ids
from support.requests import forced, run

IDS = np.random.default_rng(0).integers(VOCAB, size=700).tolist()


def saved(folder, family, **settings):
    model = family_model(family, **{"max_position_embeddings": 1024} | settings)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_through_preemption_and_cache_hits(device, tmp_path, family):
    model = saved(tmp_path, family)
    texts = [random_ids(model, seed, 140) for seed in range(3)]
    texts.append(texts[0])
    options = LoadOptions(device, context=192, chunk=48, sequences=4, cache_tokens=320)
    engine = Engine(tmp_path, options)
    starts = [100, 50, 60, 110]
    results = run(engine, map(forced, texts, starts))
    for text, start, result in zip(texts, starts, results, strict=True):
        assert_logprobs_match(result, reference_logits(model, text)[start - 1 : -1])
    stats = engine.stats()
    assert stats.preemptions > 0
    assert stats.cached_tokens >= 64
    assert stats.cache_use == 0


@pytest.fixture(scope="module", params=["gemma3_text", "recurrent_gemma", "qwen3_5_text"])
def stateful(request, tmp_path_factory):
    """A model with windows, one with recurrent state too, and one with that and full attention."""
    folder = tmp_path_factory.mktemp("stateful")
    return folder, saved(folder, request.param)


def assert_right(model, prompt, result):
    logits = reference_logits(model, prompt + result.tokens)
    assert_logprobs_match(result, logits[len(prompt) - 1 : -1])


def question(prompt, tokens=5):
    return Request(prompt, tokens, Sampling(seed=1), ignore_eos=True, logprobs=20)


def test_a_prompt_that_shares_any_part_of_an_earlier_one_matches(device, stateful):
    folder, model = stateful
    engine = Engine(folder, LoadOptions(device))
    run(engine, [question(IDS[:300])])
    cached = []
    for shared in (63, 64, 65, 200, 201, 299):
        prompt = IDS[:shared] + IDS[500:503]
        (result,) = run(engine, [question(prompt)])
        assert_right(model, prompt, result)
        cached.append(result.cached_tokens)
    # A recurrent state is kept at a fork from the first time that a prompt takes it.
    assert [cached[i] for i in (0, 2, 4, 5)] == [0, 64, 192, 256]


@pytest.mark.parametrize("at_once", [False, True])
def test_a_system_prompt_is_computed_once(device, stateful, at_once):
    folder, model = stateful
    engine = Engine(folder, LoadOptions(device))
    prompts = [IDS[:600] + IDS[start : start + 12] for start in range(600, 700, 20)]
    requests = list(map(question, prompts))
    results = run(engine, requests) if at_once else [run(engine, [r])[0] for r in requests]
    assert [result.cached_tokens for result in results] == [0] + 4 * [576]
    for prompt, result in zip(prompts[::4], results[::4], strict=True):
        assert_right(model, prompt, result)


@pytest.mark.parametrize(("family", "heads"), [("qwen3", 32), ("qwen3_5_text", 16)])
def test_requests_that_decode_on_long_shared_prefixes_match(device, tmp_path, family, heads):
    """A token takes 16 KiB of a layer's cache, so at first these share 180 MiB, and attention reads
    each prefix once. Then they end in turn, until that no longer pays."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads}
    model = saved(tmp_path, family, **sizes)
    prefixes = [random_ids(model, seed, 850) for seed in range(2)]
    prompts = [prefixes[i % 5 == 0] + IDS[i : 2 * i + 3] for i in range(16)]
    engine = Engine(tmp_path, LoadOptions(device, sequences=16, cache_tokens=4096))
    results = run(engine, [question(prompt, 8 + i // 2) for i, prompt in enumerate(prompts)])
    for prompt, result in zip(prompts[10::4], results[10::4], strict=True):
        assert_right(model, prompt, result)


def test_the_next_turn_resumes_from_the_answer(device, stateful):
    folder, model = stateful
    engine = Engine(folder, LoadOptions(device))
    prompt = IDS[:50] + run(engine, [question(IDS[:50], 100)])[0].tokens + IDS[50:55]
    (result,) = run(engine, [question(prompt)])
    assert result.cached_tokens == 128
    assert_right(model, prompt, result)


@pytest.mark.parametrize("chunk", [40, 105])
def test_a_text_much_longer_than_its_pages_matches(device, stateful, chunk):
    folder, model = stateful
    engine = Engine(folder, LoadOptions(device, chunk=chunk, sequences=1))
    assert row_error(engine.logits(IDS), reference_logits(model, IDS)) < TOLERANCE


def test_a_recurrent_models_memory_does_not_grow_with_the_context(tmp_path):
    saved(tmp_path, "recurrent_gemma", max_position_embeddings=1 << 20)
    short, long = (Engine(tmp_path, LoadOptions("cpu", context=n)) for n in (4096, 1 << 20))
    assert short.cache_bytes == long.cache_bytes


@pytest.mark.parametrize("sequences", [None, 1])
def test_gemma3_takes_under_a_third_of_the_cache_that_full_layers_would(
    device, tmp_path, sequences
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 32768}
    windows = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 1024}
    saved(tmp_path, "gemma3_text", **sizes, **windows)
    engine = Engine(tmp_path, LoadOptions(device, sequences=sequences))
    assert engine.context == 32768
    assert engine.cache_bytes < 6 * 32768 * (2 * 2 * 64 * 2) / 3


@pytest.mark.parametrize("kv_type", ["int8", "fp8"])
@pytest.mark.parametrize(("family", "name"), [("qwen2", "k_proj.bias"), ("qwen3", "k_norm.weight")])
def test_very_large_key_channels_survive_a_quantized_cache(device, tmp_path, kv_type, family, name):
    model = family_model(family)
    attention = model.model.layers[0].self_attn
    slow = [attention.head_dim // 2 - 2, attention.head_dim // 2 - 1]
    slow += [channel + attention.head_dim // 2 for channel in slow]
    attention.get_parameter(name).data[slow] = 300
    if family == "qwen3":  # Its queries make up for that.
        attention.q_norm.weight.data[slow] = 1 / 300
    model.save_pretrained(tmp_path)
    logits = Engine(tmp_path, LoadOptions(device, kv_type=kv_type)).logits(IDS[:100])
    assert row_error(logits, reference_logits(model, IDS[:100])) < 0.1


def test_filling_the_memory_gives_each_request_a_context(tiny):
    options = {"device": "cpu", "context": 4096}
    with pytest.warns(UserWarning, match="trained on"):
        modest, full = (Engine(tiny, LoadOptions(**options, fill_memory=f)) for f in (False, True))
    assert modest.cache_tokens < full.cache_tokens == full.sequences * 4096
