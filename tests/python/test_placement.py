"""A GPU that leaves weights to the CPU gives the same answers.

With one thread, all but the shortest steps stream their weights. Those of a graph never do.
"""

import itertools

import pytest

import qmill
from qmill._engine import Engine, LoadOptions, Request
from support.adapters import adapt
from support.blocks import row_error
from support.families import FAMILIES, TOLERANCE, assert_matches, family_model
from support.mtp import MtpLayer
from support.named_layers import LAYERS, compressed_config, save_quantized
from support.requests import GREEDY, run


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_with_a_layer_and_all_experts_on_the_cpu(tmp_path, family):
    model = family_model(family)
    model.save_pretrained(tmp_path)
    placement = {"gpu_layers": model.config.num_hidden_layers, "cpu_expert_layers": 99}
    assert "first 1 layers" in Engine(tmp_path, LoadOptions("cuda", **placement)).placement
    assert_matches(model, tmp_path, "cuda", threads=1, **placement)


@pytest.mark.gpu
def test_an_adapter_goes_with_its_layers(tmp_path):
    model = family_model("llama")
    model.save_pretrained(tmp_path)
    lora = tmp_path / "lora"
    assert_matches(adapt(model, lora), tmp_path, "cuda", lora=lora, threads=1, gpu_layers=1)


@pytest.mark.gpu
def test_streamed_weights_of_every_kind_give_the_gpus_own_logits(tmp_path):
    kinds = itertools.cycle(LAYERS)
    config = compressed_config({"num_bits": 4, "strategy": "group", "group_size": 64})
    save_quantized(family_model("qwen2"), tmp_path, config, lambda module: next(kinds))
    shared, whole = (
        Engine(tmp_path, LoadOptions("cuda", threads=1, gpu_layers=layers)) for layers in (1, 99)
    )
    assert shared.weight_bytes + shared.host_bytes / 2 < whole.weight_bytes
    assert row_error(shared.logits(range(90)), whole.logits(range(90))) < TOLERANCE / 16


@pytest.mark.gpu
def test_drafts_and_the_prefix_cache_change_no_answer(tmp_path):
    folder = MtpLayer(family_model("qwen3_5_text")).save_folder(tmp_path)
    plain, drafting = (
        Engine(folder, LoadOptions("cuda", threads=2, gpu_layers=1, **options))
        for options in ({"spec_type": "none"}, {"fixed_drafts": True})
    )
    request = Request(list(range(2, 72)), 20, GREEDY, ignore_eos=True)
    first, again, drafted = (run(engine, [request])[0] for engine in (plain, plain, drafting))
    assert again.cached_tokens == 64
    assert drafting.stats().drafted_tokens > 0
    assert first.tokens == again.tokens == drafted.tokens


def test_the_cpu_has_nothing_to_place(tiny):
    engine = Engine(tiny, LoadOptions("cpu", gpu_layers=1, cpu_expert_layers=1))
    assert (engine.placement, engine.host_bytes) == ("", 0)
    with pytest.raises(ValueError, match="gpu_layers is 0"):
        qmill.Model(tiny, "cpu", gpu_layers=0)
