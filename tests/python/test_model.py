"""`qmill.Model` against transformers."""

import numpy as np
import pytest
import torch

import qmill
from qmill._engine import Engine, LoadOptions
from support.blocks import row_error
from support.checkpoints import (
    CONTEXT,
    VOCAB,
    edit_json,
    load_reference,
    random_model,
    reference_logits,
    save_random_llama,
)
from support.gguf_files import convert_to_gguf
from support.requests import tokens_of

IDS = np.random.default_rng(0).integers(VOCAB, size=150).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def tolerance(dtype=torch.float32):
    """On the way to the logits, some 16 values in a row are rounded to 16 bits, independently. The
    bound is four times what that adds up to."""
    return 4 * 16**0.5 * 2.0 ** (-8 if dtype == torch.bfloat16 else -11)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="grouped-query"),
        pytest.param({"num_key_value_heads": 4}, id="multi-head"),
        pytest.param({"tie_word_embeddings": True}, id="tied"),
        pytest.param({"head_dim": 128, "num_key_value_heads": 1}, id="wide-heads"),
        pytest.param({"rope_parameters": LLAMA3_ROPE}, id="llama3-scaling"),
        pytest.param({"dtype": torch.float16}, id="f16"),
        pytest.param({"dtype": torch.bfloat16}, id="bf16"),
    ],
)
def test_logits_match_transformers(device, tmp_path, settings):
    save_random_llama(tmp_path, **settings)
    expected = reference_logits(load_reference(tmp_path), IDS)
    for chunk in (2048, 37, 1):
        logits = qmill.Model(tmp_path, device, chunk=chunk).logits(IDS)
        assert logits.dtype == np.float32
        assert row_error(logits, expected) < tolerance(settings.get("dtype")), chunk


def test_gguf_matches_safetensors(device, tiny, tiny_gguf):
    logits = qmill.Model(tiny_gguf, device).logits(IDS)
    assert row_error(logits, qmill.Model(tiny, device).logits(IDS)) < tolerance()
    assert row_error(logits, reference_logits(load_reference(tiny), IDS)) < tolerance()


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantizing_at_load_equals_a_quantized_file(device, tiny_gguf, tiny, tmp_path, format):
    file = convert_to_gguf(tiny, tmp_path / "quantized.gguf", format, head_format="Q8_0")
    np.testing.assert_array_equal(
        qmill.Model(tiny_gguf, device, quant=format).logits(IDS),
        qmill.Model(file, device).logits(IDS),
    )


def test_logits_start_from_an_empty_state(device, tiny):
    model = qmill.Model(tiny, device)
    first = model.logits(IDS)
    next(model.generate("An abandoned generation", temperature=0))
    np.testing.assert_array_equal(model.logits(np.array(IDS)), first)
    assert model.logits([]).shape == (0, VOCAB)


def test_greedy_tokens_are_the_references_likeliest(device, tiny):
    tokens = tokens_of(Engine(tiny, LoadOptions(device)), IDS, 40, ignore_eos=True)
    assert len(tokens) == 40
    logits = reference_logits(load_reference(tiny), IDS + tokens)[len(IDS) - 1 : -1]
    shortfall = logits.max(axis=1) - logits[np.arange(40), tokens]
    assert shortfall.max() < 2 * tolerance() * logits.std()


def test_values_past_the_range_of_an_f16_cache_are_an_error_that_names_the_remedy(device, tmp_path):
    reference = random_model("llama")
    reference.model.layers[0].self_attn.v_proj.weight.data *= 2.0**17
    reference.model.layers[0].self_attn.o_proj.weight.data /= 2.0**17
    reference.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"not finite.*bf16"):
        qmill.Model(tmp_path, device).logits(IDS)
    logits = qmill.Model(tmp_path, device, kv_type="bf16").logits(IDS)
    assert row_error(logits, reference_logits(reference, IDS)) < tolerance(torch.bfloat16)


def test_a_context_past_the_trained_one_is_reported(tiny):
    with pytest.warns(UserWarning, match=f"exceeds the {CONTEXT} tokens"):
        qmill.Model(tiny, "cpu", context=CONTEXT + 1)


def test_a_seed_fixes_the_text(device, tiny):
    model = qmill.Model(tiny, device)
    texts = ["".join(model.generate("Hello", 24, 1.0, seed=seed)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generation_stops_on_any_eos_id(folder, file):
    model = qmill.Model(folder, "cpu")
    assert list(model.generate("Hi", 4, 0))
    first = model.logits(model._get_tokenizer().encode_prompt("Hi", raw=False).ids)[-1].argmax()
    edit_json(folder / file, eos_token_id=[1, int(first)])
    assert list(qmill.Model(folder, "cpu").generate("Hi", 4, 0)) == []


def test_an_interrupt_cancels_a_load(tiny):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Engine(tiny, LoadOptions("cpu"), interrupt)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.logits([VOCAB]), f"id {VOCAB} is outside"),
        (lambda model: model.logits([-1]), "id -1 is outside"),
        (lambda model: model.logits([[1, 2]]), "list of integers"),
        (lambda model: model.logits([1.5]), "list of integers"),
        (
            lambda model: model.logits([1] * (CONTEXT + 1)),
            f"{CONTEXT + 1} tokens.* {CONTEXT}",
        ),
        (lambda model: model.generate("Hi", -1), "max_tokens"),
        (lambda model: model.generate("Hi", temperature=float("nan")), "temperature"),
        (lambda model: model.generate("Hi", top_p=0), "top_p"),
        (lambda model: model.generate([{"text": "Hi"}]), "role"),
        (lambda model: model.generate("Hi", stop=""), "stop"),
        (lambda model: model.generate("Hi", logit_bias={VOCAB: 1}), "outside"),
        (lambda model: model.complete("Hi"), "list of prompts"),
        (lambda model: model.complete(["Hi", []]), "empty"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_model_usable(tiny, use, message):
    model = qmill.Model(tiny, "cpu")
    with pytest.raises(ValueError, match=message):
        use(model)
    assert np.isfinite(model.logits([1, 2])).all()


def test_a_real_model_matches_transformers_and_answers(device, smollm):
    model = qmill.Model(smollm, device, context=256)
    ids = model._get_tokenizer().encode_prompt("What is the capital of France?", raw=False).ids
    expected = reference_logits(load_reference(smollm), ids)
    assert row_error(model.logits(ids), expected) < tolerance(torch.bfloat16)

    quantized = qmill.Model(smollm, device, quant="Q8_0", context=256)
    assert "Paris" in "".join(quantized.generate("What is the capital of France?", 16, 0))
