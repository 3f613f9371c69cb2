"""A model whose layers are split among devices gives the answers of one device.

The stages lie on one GPU, or on the CPU, whose ops refuse a tensor of another stage as a second
GPU's would.
"""

import numpy as np
import pytest

import qmill
from qmill._engine import Engine, LoadOptions, Request
from support.adapters import adapt
from support.families import FAMILIES, LENGTH, TOLERANCE, assert_matches, family_model
from support.mtp import MtpLayer
from support.requests import GREEDY, run

# With so small a first share, all layers lie on later stages.
SHARES = {"halves": (1, 1), "none_on_the_first": (0.01, 1, 1)}


def stages(device, shares):
    return ",".join([device] * len(shares))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_one_device(tmp_path, device, family):
    model = family_model(family)
    model.save_pretrained(tmp_path)
    # With 9 to 64 tokens, a product's kernel depends on its neighbours on the same GPU, and so does
    # its rounding. Chunks of 72 and 8 tokens must give the same bits.
    for chunk, tolerance in [(72, 0), (50, TOLERANCE / 2)]:
        whole = Engine(tmp_path, LoadOptions(device, chunk=chunk)).logits(range(LENGTH))
        for shares in SHARES.values():
            options = LoadOptions(stages(device, shares), chunk=chunk, tensor_split=shares)
            split = Engine(tmp_path, options)
            assert "its layers are split" in split.placement
            errors = np.linalg.norm(split.logits(range(LENGTH)) - whole, axis=1)
            assert np.all(errors <= tolerance * np.linalg.norm(whole, axis=1))
    assert_matches(model, tmp_path, stages(device, (1, 1)), tensor_split=(1, 1))


def test_an_adapter_goes_with_its_layers(tmp_path, device):
    model = family_model("llama")
    model.save_pretrained(tmp_path)
    lora = tmp_path / "lora"
    assert_matches(
        adapt(model, lora), tmp_path, f"{device},{device}", lora=lora, tensor_split=(1, 1)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_next"])
def test_every_stage_can_leave_its_experts_to_the_cpu(tmp_path, family):
    model = family_model(family)
    model.save_pretrained(tmp_path)
    options = {"tensor_split": (1, 1), "cpu_expert_layers": 99, "threads": 1}
    assert_matches(model, tmp_path, "cuda,cuda", **options)


@pytest.mark.parametrize("shares", SHARES.values(), ids=SHARES)
@pytest.mark.parametrize("drafter", ["draft-mtp", "ngram-simple", "draft-simple"])
def test_drafts_and_the_prefix_cache_change_no_answer(tmp_path, device, shares, drafter):
    options = {"spec_type": drafter, "fixed_drafts": True, "sequences": 2}
    if drafter == "draft-simple":
        family_model("llama").save_pretrained(folder := tmp_path)
        options["draft_model"] = folder
    else:
        folder = MtpLayer(family_model("qwen3_5_text")).save_folder(tmp_path)
    whole = Engine(folder, LoadOptions(device, **options))
    split = Engine(folder, LoadOptions(stages(device, shares), tensor_split=shares, **options))
    requests = [Request(list(range(2, end)), 20, GREEDY, ignore_eos=True) for end in (72, 9)]
    for cached in (0, 64):
        wanted, got = run(whole, requests), run(split, requests)
        assert got[0].cached_tokens == cached
        assert [result.tokens for result in got] == [result.tokens for result in wanted]
    assert split.stats().drafted_tokens > 0
    assert split.stats().accepted_tokens == whole.stats().accepted_tokens


def test_a_model_takes_a_list_of_devices_and_their_shares(tiny, device):
    with qmill.Model(tiny, device) as whole:
        wanted = whole.complete(["Hello"], max_tokens=8, temperature=0)[0].token_ids
    with qmill.Model(tiny, f"{device}, {device}", tensor_split=[1, 1.5]) as split:
        assert split.complete(["Hello"], max_tokens=8, temperature=0)[0].token_ids == wanted


def test_the_cpu_alone_has_nothing_to_split(tiny):
    assert Engine(tiny, LoadOptions("cpu", tensor_split=(3, 1))).placement == ""


@pytest.mark.parametrize(
    ("devices", "shares", "message"),
    [
        ("cpu", "3,1", "must be numbers"),
        ("cpu", (), "must be numbers"),
        ("cpu", (1, float("inf")), "must be finite"),
        ("cpu,", None, "unknown device"),
        ("cpu,cuda:0", None, "cannot be split between cpu and cuda:0"),
        ("cpu,cpu", (1, 1, 1), "a share to 3 devices"),
    ],
)
def test_a_bad_split_is_refused(tiny, devices, shares, message):
    with pytest.raises(ValueError, match=message):
        qmill.Model(tiny, devices, tensor_split=shares)
