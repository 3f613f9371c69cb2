"""GGUF files as Google, Ollama and llama.cpp of several ages write them, through both doors."""

import math

import numpy as np
import pytest
import torch

import qmill
import qmill.transformers
from qmill._checkpoint import read_decoder
from support.blocks import row_error
from support.checkpoints import reference_logits
from support.families import FAMILIES, TOLERANCE, family_model, random_ids
from support.gguf_files import edit_gguf, finish, llama_writer, save_gguf

VISION = {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.head_count": 16}
NO_DEFAULTS = {"attention.layer_norm_rms_epsilon": None, "rope.freq_base": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_AMPLITUDE = 1 + 0.1 * math.log(4)


def edited(model, folder, *changes, **more):
    return edit_gguf(save_gguf(model, folder / "a.gguf"), folder / "b.gguf", *changes, **more)


def assert_both_doors_match(model, path):
    ids = random_ids(model, seed=1)
    expected = reference_logits(model, ids)
    assert row_error(qmill.Model(path, "cpu").logits(ids), expected) < TOLERANCE
    converted = qmill.transformers.from_gguf(path, "cpu", torch.float32)
    assert row_error(reference_logits(converted, ids), expected) < TOLERANCE


def add_towers(tensors):
    for name in ("v.post_layernorm.weight", "mm.0.weight", "a.conv1d.1.bias"):
        tensors[name] = np.ones(8, np.int16)


def gemma3(full, local_base=1e4, **settings):
    ropes = {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6} | full,
        "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
    }
    return family_model("gemma3_text", rope_parameters=ropes, **settings)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2"])
def test_towers_and_their_settings_are_skipped(tmp_path, family):
    model = family_model(family)
    settings = VISION | {"audio.block_count": 2, "rope.dimension_sections": [8, 12, 12, 0]}
    assert_both_doors_match(model, edited(model, tmp_path, settings, add_towers))


def test_ollamas_large_gemma3_has_its_defaults_and_its_scaling(tmp_path):
    model = gemma3({"rope_type": "linear", "factor": 8.0}, max_position_embeddings=131072)
    assert_both_doors_match(model, edited(model, tmp_path, NO_DEFAULTS | VISION, add_towers))


def test_ollamas_small_gemma3_has_its_own_keys_and_no_cap(tmp_path):
    model = gemma3({"rope_theta": 300.0}, 50.0, layer_types=["full_attention", "sliding_attention"])
    model.lm_head.weight.data *= 10  # A cap would show.
    settings = {
        "rope.freq_base": None,
        "rope.global.freq_base": 300.0,
        "rope.local.freq_base": 50.0,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window_pattern": [False, True],
    }
    assert_both_doors_match(model, edited(model, tmp_path, settings))


def test_ollamas_gemma3_with_yarn_and_no_windows(tmp_path):
    model = gemma3(YARN | {"beta_fast": 8.0, "beta_slow": 2.0}, layer_types=["full_attention"] * 2)
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 128}
    scaling |= {"beta_fast": 8.0, "beta_slow": 2.0, "extrapolation_factor": 1.0}
    settings = {f"rope.scaling.{name}": value for name, value in scaling.items()}
    assert_both_doors_match(model, edited(model, tmp_path, settings))


def test_ollamas_gpt_oss_has_its_own_names_and_an_unstated_yarn(tmp_path):
    def rename(tensors):
        ollamas = {
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        }
        for usual, own in ollamas.items():
            for name in [name for name in tensors if usual in name]:
                tensors[name.replace(usual, own)] = tensors.pop(name)

    model = family_model("gpt_oss")
    settings = {"rope.scaling.type": None, "expert_feed_forward_length": None}
    assert_both_doors_match(model, edited(model, tmp_path, settings, rename, architecture="gptoss"))


def test_ollamas_first_gpt_oss_files_are_refused(tmp_path):
    def join(tensors):
        tensors["blk.0.ffn_gate_up_exps.weight"] = tensors.pop("blk.0.ffn_gate_exps.weight")

    with pytest.raises(OSError, match="pull the model again"):
        qmill.Model(edited(family_model("gpt_oss"), tmp_path, {}, join, architecture="gptoss"))


OLLAMAS_MISTRAL3 = {
    "image_token_index": 10,
    "spatial_merge_size": 2,
    "mm.projector_bias": False,
    "vision.block_count": 24,
}


@pytest.mark.parametrize(
    "scaling",
    [
        {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        {"type": None, "factor": None},
    ],
)
def test_ollamas_ministral_3(tmp_path, scaling):
    rope = FAMILIES["ministral3"]["rope_parameters"] | {"max_position_embeddings": 100}
    model = family_model("ministral3", max_position_embeddings=100, rope_parameters=rope)
    scaling = scaling | {"yarn_log_multiplier": None}
    settings = {f"rope.scaling.{name}": value for name, value in scaling.items()}
    settings |= {"attention.temperature_scale": None, "rope.scaling_beta": 0.3}
    assert_both_doors_match(model, edited(model, tmp_path, settings | OLLAMAS_MISTRAL3, add_towers))


@pytest.mark.parametrize(("kind", "beta"), [("default", "beta"), ("", "yarn_beta")])
def test_ollamas_mistral_small_states_its_want_of_scaling_with_zeros(tmp_path, kind, beta):
    model = family_model("mistral")
    scaling = {"type": kind, "factor": 0.0, f"{beta}_fast": 0.0, f"{beta}_slow": 0.0}
    settings = {f"rope.scaling.{name}": value for name, value in scaling.items()} | OLLAMAS_MISTRAL3
    assert_both_doors_match(model, edited(model, tmp_path, settings, architecture="mistral3"))


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    """What qmill makes of a family's file with other settings. Its tensors need not fit them."""
    folder = tmp_path_factory.mktemp("settings")

    def read(family, settings):
        source = folder / f"{family}.gguf"
        if not source.exists():
            save_gguf(family_model(family), source)
        return read_decoder(edit_gguf(source, folder / "edited.gguf", settings))[0]

    return read


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        (NO_DEFAULTS | {"block_count": 34, "context_length": 8192}, 8),
        ({"rope.local.freq_base": 1e4, "block_count": 48}, 8),
        (NO_DEFAULTS | {"block_count": 26, "context_length": 32768}, None),
        ({"block_count": 34, "context_length": 131072}, None),
        (VISION | {"context_length": 131072, "rope.scaling.factor": 2.0}, 2),
    ],
)
def test_only_ollamas_large_gemma3_is_scaled_without_saying_so(settings_of, settings, factor):
    assert settings_of("gemma3_text", settings).rope.get("factor") == factor


@pytest.mark.parametrize(
    ("family", "layers", "hidden", "head_dim", "scale"),
    [
        ("gemma2", 56, 4608, 128, pytest.approx(144**-0.5)),
        ("gemma2", 46, 3584, 256, None),
        ("gemma3_text", 50, 5376, 128, pytest.approx(168**-0.5)),
        ("gemma3_text", 62, 3840, 256, None),
    ],
)
def test_a_merged_gemma_keeps_its_scale(settings_of, family, layers, hidden, head_dim, scale):
    settings = {"block_count": layers, "embedding_length": hidden, "attention.head_count": 32}
    settings |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    assert settings_of(family, settings).attention_scale == scale


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, 0)])
def test_the_first_mistral_alone_has_a_window(settings_of, base, window):
    sizes = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768}
    assert settings_of("mistral", sizes | {"rope.freq_base": base}).windows == [window] * 32


@pytest.mark.parametrize(
    ("settings", "amplitude"),
    [
        ({"rope.scaling.yarn_attn_factor": 1 / YARN_AMPLITUDE}, 1.0),
        ({"rope.scaling.yarn_attn_factor": 1.0}, YARN_AMPLITUDE),
        ({"rope.scaling.yarn_attn_factor": YARN_AMPLITUDE}, YARN_AMPLITUDE),
        (
            {"rope.scaling.attn_factor": 0.5, "rope.scaling.yarn_ext_factor": 1.0},
            YARN_AMPLITUDE / 2,
        ),
    ],
)
@pytest.mark.filterwarnings("error:.*yarn_attn_factor")
def test_yarns_attention_factor_is_applied(tmp_path, settings, amplitude):
    model = family_model("qwen3", rope_parameters=YARN | {"attention_factor": amplitude})
    assert_both_doors_match(model, edited(model, tmp_path, settings))


def test_an_attention_factor_with_two_readings_is_reported(tmp_path):
    model = family_model("qwen3", rope_parameters=YARN | {"attention_factor": 1.5 * YARN_AMPLITUDE})
    path = edited(model, tmp_path, {"rope.scaling.yarn_attn_factor": 1.5})
    with pytest.warns(UserWarning, match="yarn_attn_factor is 1.5, and is taken to multiply"):
        assert_both_doors_match(model, path)


@pytest.mark.parametrize(
    ("family", "own", "settings"),
    [
        ("llama", {}, {"pooling_type": 0, "expert_count": 0}),
        ("mistral", {"head_dim": 128}, {"attention.head_dim": 128, "rope.dimension_count": 64}),
        ("mistral", {}, {"rope.freq_base": None, "attention.layer_norm_epsilon": 1e-5}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False},
            {"norm_top_k_prob": False, "expert_feed_forward_length": None, "expert_gating_func": 1},
        ),
    ],
)
def test_other_converters_settings(tmp_path, family, own, settings):
    model = family_model(family, **own)
    assert_both_doors_match(model, edited(model, tmp_path, settings))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_q_k_and_v_in_one_tensor(tmp_path, family):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)

    model = family_model(family)
    assert_both_doors_match(model, edited(model, tmp_path, edit=fuse))


def test_an_early_mixtral_with_a_tensor_for_each_expert(tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{e}"): w for e, w in enumerate(tensors.pop(name))}

    model = family_model("mixtral")
    assert_both_doors_match(model, edited(model, tmp_path, edit=unstack))


@pytest.mark.parametrize(("family", "modules"), [("llama", "o"), ("qwen2", "qkv")])
def test_a_bias_that_is_left_out_is_zero(tmp_path, family, modules):
    def drop_zeros(tensors):
        for name in [name for name, values in tensors.items() if not values.any()]:
            del tensors[name]

    model = family_model(family)
    for layer in model.model.layers:
        for module in modules:
            getattr(layer.self_attn, f"{module}_proj").bias.data.zero_()
    assert_both_doors_match(model, edited(model, tmp_path, edit=drop_zeros))


@pytest.mark.parametrize("load", [qmill.Model, qmill.transformers.from_gguf])
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3", {"pooling_type": 4}, "embeds or ranks text"),
        ("qwen3", {"rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor is 0.5"),
        ("qwen3", {"rope.scaling.yarn_attn_factor": 0.0}, "yarn_attn_factor is 0"),
        ("qwen3_moe", {"expert_gating_func": 2}, "expert_gating_func is 2"),
        ("gemma2", {"attention.sliding_window_pattern": [True]}, "a flag for each layer"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, load, family, settings, message):
    with pytest.raises(OSError, match=message):
        load(edited(family_model(family), tmp_path, settings), "cpu")


@pytest.mark.parametrize("load", [qmill.Model, qmill.transformers.from_gguf])
@pytest.mark.parametrize(
    ("kind", "name"), [(31, "Q4_0_4_4"), (36, "IQ4_NL_4_4"), (77, "ggml type 77")]
)
def test_a_type_that_is_not_implemented_is_named(tmp_path, load, kind, name):
    writer = llama_writer(tmp_path / "m.gguf", family_model("llama").config, 1e4)
    writer.add_tensor("token_embd.weight", np.zeros((320, 256), np.int8))
    writer.tensors[0]["token_embd.weight"].dtype = kind
    finish(writer)
    with pytest.raises(OSError, match=f"token_embd.weight is stored as {name},"):
        load(tmp_path / "m.gguf", "cpu")
