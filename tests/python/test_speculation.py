"""Speculative decoding changes the speed alone, and each drafter guesses what it should."""

import collections
import functools
import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import qmill
from qmill._engine import Engine, LoadOptions, Request, Sampling
from support.checkpoints import VOCAB, random_model, save_random_llama
from support.families import TOLERANCE, assert_logprobs_match, family_model
from support.gguf_files import save_gguf
from support.mtp import MtpLayer
from support.requests import GREEDY, forced, run
from support.servers import serve_command

PAGE = 64
HYBRID = "qwen3_5_text"


def load(path, device, **options):
    return Engine(path, LoadOptions(device, **{"threads": 1, "fixed_drafts": True} | options))


def random_text(length, seed=0):
    return np.random.default_rng(seed).integers(2, VOCAB, size=length).tolist()


def unfiltered(temperature, seed=0, **options):
    return Sampling(temperature, top_k=0, top_p=1, min_p=0, seed=seed, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of a family's model. The hybrid one has an MTP layer."""

    @functools.cache
    def save(family):
        folder, model = tmp_path_factory.mktemp(family), family_model(family)
        if family == HYBRID:
            return MtpLayer(model).save_folder(folder)
        model.save_pretrained(folder)
        return folder

    return save


def gumbel_noise(seed, number):
    """For each token, from SplitMix64's streams for the seed, the draw and the token."""

    def mix(state, index):
        z = state + (np.array(index, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
        z = (z ^ z >> 27) * 0x94D049BB133111EB
        return z ^ z >> 31

    bits = mix(mix(mix(seed, 0), number), range(VOCAB))
    return -np.log(-np.log1p(-((bits >> 24) + 0.5) * 2.0**-40))


def assert_drawn_from(plain, request, result):
    """Each token wins its draw among the logits that `plain` gives for the same text."""
    sampling = request.sampling
    logits = plain.logits([*request.prompt, *result.tokens[:-1]])[len(request.prompt) - 1 :]
    tolerance = 2 * TOLERANCE  # Both sides are rounded.
    assert_logprobs_match(result, logits, tolerance)
    for number, (token, row) in enumerate(zip(result.tokens, logits, strict=True)):
        counts = np.bincount(result.tokens[:number], minlength=VOCAB)
        scores = row - sampling.frequency_penalty * counts
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        scores += sampling.temperature * gumbel_noise(sampling.seed, number)
        assert scores.max() - scores[token] < 2 * tolerance * row.std()


@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("llama", "ngram-simple"),
        ("gemma3_text", "llama"),
        ("llama", "gemma3_text"),
        ("gemma4_unified_text", "gemma4_text"),
        ("recurrent_gemma", "llama"),
        (HYBRID, "ngram-simple"),
        (HYBRID, "llama"),
        (HYBRID, "draft-mtp"),
    ],
)
def test_answers_are_those_of_the_plain_run(device, saved, family, drafter):
    """Through batching, preemption, penalties, prefix hits and a full context."""
    sizes = {"context": 3 * PAGE, "chunk": 50, "sequences": 3, "cache_tokens": 4 * PAGE}
    drafting = {"spec_type": drafter} if "-" in drafter else {"draft_model": saved(drafter)}
    engine = load(saved(family), device, max_drafts=4, **sizes, **drafting)
    plain = load(saved(family), device, spec_type="none", **sizes)
    # Any drafter often agrees where the noise is strong, and n-grams do among few tokens.
    samplings = [
        unfiltered(3, seed=1),
        unfiltered(3, seed=2, frequency_penalty=0.5),
        unfiltered(1, logit_bias={5: 30, 6: 30}),
        unfiltered(0),
    ]
    first = [
        Request(random_text(length), 80, sampling, ignore_eos=True, logprobs=20)
        for length, sampling in zip((1, 30, 55, 70), samplings, strict=True)
    ]
    results = run(engine, first)
    assert engine.stats().preemptions > 0

    # Alone, and then as the next turn, which starts at the answer's last whole page.
    alone = Request(random_text(60, 1), 75, samplings[0], ignore_eos=True, logprobs=20)
    results += run(engine, [alone])
    turn = Request([*alone.prompt, *results[-1].tokens, 7], None, samplings[2], True, logprobs=20)
    results += run(engine, [turn])
    assert (results[-1].cached_tokens, results[-1].finish) == (2 * PAGE, "context")
    assert [len(result.tokens) for result in results] == [80, 80, 80, 80, 75, 57]

    for request, result in zip([*first, alone, turn], results, strict=True):
        assert_drawn_from(plain, request, result)
    stats = engine.stats()
    assert 30 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.accepted_tokens == sum(result.accepted_tokens for result in results)
    assert stats.drafted_tokens == sum(result.drafted_tokens for result in results)
    assert stats.cache_use == 0


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_a_stop_at_each_place_of_a_round_ends_the_answer_and_serves_the_next_turn(
    device, saved, family
):
    engine = load(saved(family), device, draft_model=saved("llama"), max_drafts=5)
    plain = load(saved(family), device, spec_type="none")
    noise = unfiltered(1e9)  # It alone decides, so every draft is right.
    answer = run(plain, [Request([2], 14, noise, ignore_eos=True)])[0].tokens
    assert len(set(answer)) == len(answer)
    for stop in range(1, 14):
        prompt = random_text(2 * PAGE - 8, stop)
        [result] = run(engine, [Request(prompt, 99, noise, True, [answer[stop]])])
        assert (result.tokens, result.finish) == (answer[: stop + 1], "stop")
        assert result.accepted_tokens >= stop - 3
        turn = Request([*prompt, *result.tokens, 2], 3, unfiltered(1), True, logprobs=20)
        [result] = run(engine, [turn])
        assert result.cached_tokens == (len(prompt) + stop) // PAGE * PAGE
        assert_drawn_from(plain, turn, result)


def test_a_model_that_drafts_for_itself_is_right_after_hits_shifts_and_plain_steps(device, saved):
    path = saved("gemma3_text")
    engine = load(path, device, draft_model=path, max_drafts=5, context=3 * PAGE, chunk=40)
    text = random_text(150)
    requests = [
        Request(text[:length], 61, unfiltered(0.3, seed), ignore_eos=True, keep=4)
        for seed, length in enumerate((100, 150, 70, 129))
    ]
    results = [*run(engine, requests[:1]), *run(engine, requests[1:])]
    assert all(result.cached_tokens >= PAGE for result in results[1:])
    # Each would have 50. Rounds that are cut short and a rare near tie take a few.
    assert min(result.accepted_tokens for result in results) >= 45


def test_samples_have_the_models_distribution_whatever_the_draft_models(device, tmp_path):
    def save(folder, probabilities):
        model = random_model("llama", vocab_size=4, hidden_size=64, num_hidden_layers=1)
        for name, parameter in model.named_parameters():
            torch.nn.init.constant_(parameter, "proj" not in name)
        model.lm_head.weight.data *= torch.tensor(probabilities).log()[:, None] / 64
        model.save_pretrained(folder)
        return folder

    wanted = [0.5, 0.3, 0.15, 0.05]
    draft = save(tmp_path / "b", wanted[::-1])
    # More sequences than these would run without drafts.
    engine = load(save(tmp_path / "a", wanted), device, draft_model=draft, sequences=16)
    requests = [
        Request([2], 100, Sampling(0.7, 0, 0.9, 0, seed), ignore_eos=True) for seed in range(200)
    ]
    tokens = np.concatenate([result.tokens for result in run(engine, requests)])
    assert engine.stats().accepted_tokens > 2000
    single = np.array(wanted[:3]) ** (1 / 0.7)
    single /= single.sum()
    pairs = 3 * tokens[::2] + tokens[1::2]
    # The bounds are chi-square's at p = 0.001, for 2 and 8 degrees of freedom.
    for drawn, chances, bound in ((tokens, single, 13.8), (pairs, np.outer(single, single), 26.1)):
        expected = len(drawn) * chances.ravel()
        assert np.sum((np.bincount(drawn) - expected) ** 2 / expected) < bound


def test_a_mask_sees_only_the_answers_tokens_and_binds_every_place(device, saved):
    def masked(switch, seen):
        """As a schema after reasoning, it allows all at first, and then the even tokens."""

        def mask(last, bits):
            seen.append(last)
            if len(seen) > switch:
                bits &= 0x55555555

        return Request([2] * 40, 40, unfiltered(1e9, switch), ignore_eos=True, mask=mask)

    path, sizes = saved("llama"), {"context": 2 * PAGE, "sequences": 3, "cache_tokens": 4 * PAGE}
    engine = load(path, device, draft_model=path, max_drafts=5, **sizes)
    seen = collections.defaultdict(list)
    results = run(engine, [masked(switch, seen[switch]) for switch in range(8)])
    expected = run(load(path, device), [masked(switch, []) for switch in range(8)])
    assert engine.stats().preemptions > 0
    assert engine.stats().accepted_tokens > 80
    for switch, result in enumerate(results):
        assert result.tokens == expected[switch].tokens
        assert seen[switch] == [None, *result.tokens[:-1]]
        assert not any(token % 2 for token in result.tokens[switch:])


def test_ngrams_continue_the_longest_match(device, saved):
    engine = load(saved("llama"), device, spec_type="ngram-simple", max_drafts=7)
    passage = list(range(10, 50))
    prompt = [*passage, 2, 11, 3, 10]  # The latest 11 is not the one after 10.
    text = [*prompt, *passage[1:26], *[4, 5] * 12]
    [result] = run(engine, [forced(text, len(prompt))])
    # After the first token come three full rounds, three that fail, and then 7 + 7 + 4 repeats.
    assert (result.drafted_tokens, result.accepted_tokens) == (9 * 7, 3 * 7 + 18)


def drafted_answer(layer, prompt, count, drafts=3):
    """An answer that takes the reference's drafts where they are clear, and how many it takes."""
    text, accepted, end = [*prompt, 9], 0, len(prompt) + count
    random = np.random.default_rng(0)
    while room := min(end - len(text), PAGE - (len(text) - 1) % PAGE):
        wrong = 9
        for logits in layer.draft_logits(text, min(drafts, room - 1)):
            second, best = np.sort(logits)[-2:]
            if best - second < 2 * TOLERANCE * logits.std() or random.random() < 0.15:
                wrong = int(logits.argmin())
                break
            text.append(int(logits.argmax()))
            accepted += 1
        text.append(wrong)
    return text, accepted


@pytest.mark.parametrize("family", [HYBRID, "qwen3_5_moe_text", "qwen3_next"])
def test_the_mtp_layer_drafts_as_transformers_modules_do_from_any_file(device, tmp_path, family):
    # With every expert in use, no rounding can change a router's choice.
    experts = {} if family == HYBRID else {"num_experts_per_tok": 6}
    layer = MtpLayer(family_model(family, **experts), **experts)
    prompt = random_text(PAGE + 30)
    text, accepted = drafted_answer(layer, prompt, 60)
    assert accepted > 25

    beside = layer.save_gguf(tmp_path / "mtp-model-Q8_0.gguf", alone=True)
    for path, options in (
        (layer.save_folder(tmp_path / "folder"), {}),
        (layer.save_gguf(tmp_path / "whole.gguf"), {}),
        (save_gguf(layer.trunk, tmp_path / "model-F32.gguf"), {}),
        (save_gguf(layer.trunk, tmp_path / "other.gguf"), {"draft_model": beside}),
    ):
        engine = load(path, device, chunk=40, **options)
        assert engine.spec_type == "draft-mtp"
        for cached in (0, PAGE):
            [result] = run(engine, [forced(text, len(prompt), sampling=GREEDY)])
            assert (result.cached_tokens, result.accepted_tokens) == (cached, accepted), path
    assert load(tmp_path / "other.gguf", device).spec_type == "none"
    assert load(tmp_path / "whole.gguf", device, spec_type="none").spec_type == "none"


def test_a_broken_mtp_layer_stops_the_model_only_if_it_was_asked_for(tmp_path):
    model = save_gguf(family_model(HYBRID), tmp_path / "model-F32.gguf")
    (tmp_path / "mtp-model-F32.gguf").write_bytes(model.read_bytes()[:100])
    with pytest.warns(UserWarning, match=r"without the MTP layer: .*mtp-model-F32\.gguf"):
        assert load(model, "cpu").spec_type == "none"
    with pytest.raises(OSError, match=r"mtp-model-F32\.gguf is truncated"):
        load(model, "cpu", spec_type="draft-mtp")


def test_drafting_follows_the_acceptance_and_the_load(device, saved):
    engine = load(
        saved("llama"), device, spec_type="ngram-simple", fixed_drafts=False, sequences=20
    )
    [unlike] = run(engine, [forced(list(range(2, 302)), 1)])
    assert 0 < unlike.drafted_tokens < 150
    [repeated] = run(engine, [forced([*range(2, 42), *[5, 6, 7] * 100], 1)])
    assert repeated.accepted_tokens > 200
    crowd = run(engine, [forced([5, 6, 7] * 10, 6) for _ in range(20)])
    assert not any(result.drafted_tokens for result in crowd)


@pytest.mark.parametrize("length", [1, 2.5, 4])
def test_a_synthetic_length_is_met_on_average_and_warns(device, saved, length):
    with pytest.warns(UserWarning, match="NOT THE MODEL'S"):
        engine = load(
            saved("llama"), device, spec_type="ngram-simple", max_drafts=3, synthetic_length=length
        )
    run(engine, [Request([2], 401, unfiltered(1, seed), ignore_eos=True) for seed in range(2)])
    stats = engine.stats()
    # A round's length has a deviation of at most 1.5.
    error = 3 * 1.5 / math.sqrt(stats.drafted_rows) if length % 1 else 0
    assert 1 + stats.accepted_tokens / stats.drafted_rows == pytest.approx(length, abs=error)


def test_a_model_reports_its_drafts_and_keeps_to_a_schema(device, tiny, tiny_gguf):
    options = {"json_schema": {"enum": ["the miller's daughter", 1234567]}, "max_tokens": 40}
    with qmill.Model(tiny, device, draft_model=tiny_gguf, max_drafts=0) as model:
        assert model.complete(["Hello"], 8)[0].drafted_tokens == 0
        assert model.acceptance is None
    with qmill.Model(tiny, device, spec_type="ngram-simple") as model:
        [result] = model.complete([[5] * 9], 40, logit_bias={5: 100})
        assert result.token_ids == [5] * 40
        assert 20 < result.accepted_tokens <= result.drafted_tokens
        assert model.acceptance == result.accepted_tokens / result.drafted_tokens
        [result] = model.complete(["Hello"], **options)
        assert json.loads(result.text) in options["json_schema"]["enum"]


def test_the_commands_report_the_acceptance(device, tiny, tiny_gguf):
    def output_of(*args):
        command = [sys.executable, "-m", "qmill", *map(str, args), "--device", device]
        return subprocess.run(command, input="", capture_output=True, text=True, check=True)

    answer = ("run", tiny, "Hello", "-n", 13, "--ignore-eos", "--temp", 1e9, "-s", 1, "--top-k", 0)
    answer += ("--top-p", 1, "--min-p", 0)
    drafted = output_of(*answer, "-md", tiny_gguf, "--spec-fixed")
    assert drafted.stdout == output_of(*answer).stdout
    assert "9 of 9 drafts accepted" in drafted.stderr

    bench = ("bench", tiny, "-p", 0, "-n", 9, "-r", 1, "-md", tiny, "--spec-synth-len", 4)
    table = output_of(*bench)
    assert re.search(r"synthetic acceptance \|.* 100%, 4.00 a round \|", table.stdout, re.DOTALL)
    assert "NOT THE MODEL'S" in table.stderr
    [row] = json.loads(output_of(*bench, "-o", "json").stdout)
    assert (row["draft_n"], row["draft_n_accepted"], row["tokens_per_round"]) == (12, 12, 4)


def test_the_server_reports_the_acceptance(device, tiny, tmp_path):
    flags = ("--device", device, "--spec-type", "ngram-simple", "--spec-fixed")
    with serve_command(tmp_path, tiny, *flags) as server:
        body = {"prompt": [5] * 9, "max_tokens": 33, "logit_bias": {"5": 100}}
        answer = server.fetch("/v1/completions", body).json
        assert answer["usage"]["completion_tokens"] == 33
        assert answer["timings"] == {"draft_n": 30, "draft_n_accepted": 30}
        names = ("draft_rounds", "drafted_tokens", "accepted_tokens")
        assert [server.metric(f"qmill_{name}_total") for name in names] == [2, 30, 30]


def test_a_draft_model_needs_the_same_vocabulary(folder, tiny, tiny_gguf, tmp_path):
    assert load(tiny_gguf, "cpu", draft_model=tiny).spec_type == "draft-simple"
    saved = json.loads((folder / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    for target in (tiny, tiny_gguf):
        with pytest.raises(ValueError, match=r'vocabulary is "b", and the model\'s is "a"'):
            load(target, "cpu", draft_model=folder)
    save_random_llama(tmp_path / "small", vocab_size=100)
    with pytest.raises(ValueError, match="vocabulary has 100 tokens, and the model's has 320"):
        load(tiny, "cpu", draft_model=tmp_path / "small")


def test_names_what_is_wrong_with_a_drafter(saved):
    for options, words in (
        ({"spec_type": "eagle"}, "unknown spec_type"),
        ({"spec_type": "draft-mtp"}, "has no MTP layer"),
        ({"spec_type": "draft-simple"}, "needs the path"),
        ({"spec_type": "ngram-simple", "draft_model": saved("llama")}, "takes no draft model"),
        ({"spec_type": "draft-mtp", "draft_model": saved(HYBRID)}, "Qwen3.5 and Qwen3-Next"),
        ({"draft_model": saved(HYBRID)}, "is recurrent"),
        ({"synthetic_length": 2}, "needs a drafter"),
        ({"spec_type": "ngram-simple", "max_drafts": 3, "synthetic_length": 5}, "from 1 to 4"),
    ):
        with pytest.raises(ValueError, match=words):
            load(saved("llama"), "cpu", **options)
