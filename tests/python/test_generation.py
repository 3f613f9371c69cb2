"""Text from `qmill.Model`: streamed, in batches and from many threads."""

import itertools
import math
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qmill
from support.checkpoints import (
    TRAINING_TEXT,
    VOCAB,
    load_reference,
    reference_logits,
    save_random_llama,
)

# So high a temperature leaves a draw to its noise, and none to the rounding of a batch.
NOISE = {"temperature": 1e9, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}


@pytest.fixture
def model(device, tiny):
    with qmill.Model(tiny, device, sequences=3, threads=2) as loaded:
        yield loaded


def test_threads_share_a_model(model):
    def text(seed):
        return "".join(model.generate(f"Question {seed}", 40, seed=seed, **NOISE))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(text, range(8)))
    assert together == [text(seed) for seed in range(8)]
    assert len(set(together)) == 8


def test_more_answers_may_be_open_than_run_at_once(model):
    def start(seed):
        return model.generate("Hello", 100, seed=seed, **NOISE)

    answers = [start(seed) for seed in range(5)]
    assert model.logits([1, 2]).shape == (2, VOCAB)
    pieces = zip(*itertools.zip_longest(*reversed(answers), fillvalue=""), strict=True)
    assert ["".join(own) for own in pieces] == ["".join(start(seed)) for seed in (4, 3, 2, 1, 0)]


def test_complete_takes_text_messages_and_ids(model):
    ids = model._get_tokenizer().encode_prompt("Hello", raw=False).ids
    prompts = ["Hello", [{"role": "user", "content": "Hello"}], ids, np.array(ids)]
    results = model.complete(prompts, 12, seed=1, **NOISE)
    assert results[0].text == "".join(model.generate("Hello", 12, seed=1, **NOISE))
    for result in results:
        assert result == results[0]
        assert result.text == model.detokenize(result.token_ids)
        assert (result.finish_reason, result.prompt_tokens) == ("length", len(ids))
    assert model.complete([]) == []


def test_complete_gives_the_references_log_probabilities(model, tiny):
    ids = model.tokenize(TRAINING_TEXT)
    (result,) = model.complete([ids], 6, logprobs=2, ignore_eos=True)
    logits = reference_logits(load_reference(tiny), ids + result.token_ids)[len(ids) - 1 : -1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for token, (logprob, top), row in zip(result.token_ids, result.logprobs, expected, strict=True):
        assert top[0] == (token, logprob)
        assert [p for _, p in top] == pytest.approx(np.sort(row)[:-3:-1], abs=0.02)


def test_a_later_turn_reuses_the_earlier_ones(model):
    turns = [{"role": "user", "content": TRAINING_TEXT}]
    (first,) = model.complete([turns], 5)
    turns += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    (second,) = model.complete([turns], 5)
    assert first.cached_tokens == 0
    assert second.cached_tokens >= first.prompt_tokens // 64 * 64 > 0


def test_an_answer_ends_before_its_first_stop_string(model):
    options = {"max_tokens": 60, "seed": 3, **NOISE}
    whole = "".join(model.generate("Hello", **options))
    rng = np.random.default_rng(0)
    for start, length in zip(rng.integers(len(whole) - 9, size=12), itertools.cycle([1, 3, 8])):
        stop = whole[start : start + length]
        expected = whole[: whole.index(stop)]
        assert "".join(model.generate("Hello", stop=stop, **options)) == expected
        (result,) = model.complete(["Hello"], stop=["never said", stop], **options)
        assert (result.text, result.finish_reason) == (expected, "stop")
    assert "".join(model.generate("Hello", stop=whole[-2:] + "never", **options)) == whole


def test_a_stop_token_ends_an_answer_and_is_not_shown(model):
    (result,) = model.complete(["Hello"], logit_bias={1: 100})
    assert (result.text, result.token_ids, result.finish_reason) == ("", [1], "stop")
    (result,) = model.complete(["Hello"], 30, logit_bias={1: -math.inf}, presence_penalty=100)
    assert len(set(result.token_ids)) == 30


def test_a_full_context_is_reported(tiny):
    model = qmill.Model(tiny, "cpu", context=16)
    with pytest.warns(UserWarning, match="the context of 16 is full"):
        list(model.generate([5, 6], ignore_eos=True))
    (result,) = model.complete([[5, 6]], None, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (15, "length")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(model.generate([5, 6], 40, ignore_eos=True, context_shift=True))


def test_an_abandoned_answer_stops_and_a_closed_model_refuses(model):
    next(model.generate("Hello", context_shift=True, **NOISE))
    model.complete(["Hello"] * 3, 5)
    assert model._engine.stats().running == 0
    answer = model.generate("Hello", context_shift=True, **NOISE)
    model.close()
    with pytest.raises(RuntimeError, match="closed"):
        list(answer)
    with pytest.raises(RuntimeError, match="closed"):
        model.logits([1])


def test_tokenize_and_detokenize_are_inverses(tiny):
    model = qmill.Model(tiny, "cpu")
    assert model.detokenize(model.tokenize(text := "Sacks of café, 12.")) == text
    assert qmill.__version__.count(".") == 2


def test_a_prompt_that_fails_leaves_its_batch_whole(device, folder):
    reference = load_reference(folder)
    reference.model.embed_tokens.weight.data[7] = math.nan
    reference.save_pretrained(folder)
    model = qmill.Model(folder, device)
    with pytest.warns(UserWarning, match="1 of 2 prompts failed.*not finite"):
        bad, good = model.complete([[5, 7], [5, 6]], 4, logit_bias={7: -math.inf}, ignore_eos=True)
    assert (bad.finish_reason, "not finite" in bad.error) == ("error", True)
    assert (good.finish_reason, good.error, len(good.token_ids)) == ("length", None, 4)


def run_script(source, *arguments):
    prelude = "import os, resource, sys, qmill, qmill._native as n; n.keep_torch_out()\n"
    script = prelude + textwrap.dedent(source)
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, timeout=120)


def test_a_child_can_use_the_model_right_after_an_answer_was_cut_short(tiny):
    source = """
        model = qmill.Model(sys.argv[1], "cpu", threads=1)
        for _ in range(10):
            next(model.generate([5, 6], ignore_eos=True))
            if not (child := os.fork()):
                os._exit(len(model.logits([5, 6])))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    """
    run_script(source, tiny)


def test_logits_that_do_not_fit_in_memory_leave_the_model_usable(tmp_path):
    save_random_llama(tmp_path, vocab_size=250_000, hidden_size=16, head_dim=16)
    source = """
        model = qmill.Model(sys.argv[1], "cpu", threads=1)
        expected = model.logits([1, 2])
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 400_000_000, -1))  # Room for one copy.
        try:
            model.logits([1] * 256)
        except (qmill.OutOfMemoryError, MemoryError):
            sys.exit(not (model.logits([1, 2]) == expected).all())
        sys.exit(1)
    """
    run_script(source, tmp_path)
