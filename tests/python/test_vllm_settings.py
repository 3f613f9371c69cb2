"""What the vLLM plugin tells vLLM about a GGUF file. vLLM is not needed."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qmill._text import load_tokenizer
from qmill.vllm._arguments import adopt
from support.checkpoints import TEMPLATE, TRAINING_TEXT, edit_json
from support.families import family_model
from support.gguf_files import convert_to_gguf, edit_gguf, save_gguf
from support.vocabularies import chat_ids

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def engine_args(model, **changes):
    """The fields of vLLM's `EngineArgs` that the plugin reads, with their defaults."""
    defaults = {
        "model_weights": "",
        "tokenizer": None,
        "skip_tokenizer_init": False,
        "served_model_name": None,
        "load_format": "auto",
        "data_parallel_size": 1,
        "enable_lora": False,
        "cpu_offload_gb": 0,
        "offload_group_size": 0,
        "revision": None,
        "download_dir": None,
        "hf_token": None,
    }
    return SimpleNamespace(model=str(model), **defaults | changes)


def adopted(model, cache, **changes):
    args = engine_args(model, **changes)
    adopt(args, cache)
    return args


def config_for(model, cache):
    return transformers.AutoConfig.from_pretrained(
        adopted(model, cache, skip_tokenizer_init=True).model
    )


def test_the_entry_point_imports_neither_torch_nor_vllm():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"]["vllm.general_plugins"]["qmill"].split(":")
    assert callable(getattr(importlib.import_module(module), function))
    script = f"import sys, {module}; assert not {{'torch', 'vllm'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_arguments_name_the_file_and_serve_a_second_engine(tiny_gguf, tmp_path):
    args = adopted(tiny_gguf, tmp_path)
    assert (args.model_weights, args.served_model_name) == (str(tiny_gguf), [str(tiny_gguf)])
    config = transformers.AutoConfig.from_pretrained(args.model)
    assert (config.architectures, config.eos_token_id) == (["LlamaForCausalLM"], [1])
    first = vars(args).copy()
    adopt(args, tmp_path)
    assert vars(args) == first
    assert adopted(tiny_gguf, tmp_path, tokenizer="org/repo").tokenizer == "org/repo"


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_the_tokenizer_gives_the_engines_ids(folder, tmp_path, template):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    path = convert_to_gguf(folder, tmp_path / "m.gguf")
    ours = load_tokenizer(path)
    theirs = transformers.AutoTokenizer.from_pretrained(adopted(path, tmp_path).tokenizer)
    text = TRAINING_TEXT + " Çà et là , <|eos|>  水車 ."
    assert theirs.encode(text) == ours.encode(text)
    assert theirs.decode(ours.encode(text)[1:]) == text
    messages = [{"role": "user", "content": "The mill"}]
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True)
    assert chat["input_ids"] == chat_ids(ours, messages)


def test_other_formats_under_the_same_name_do_not_share_compiled_graphs(tiny, tmp_path):
    path = tmp_path / "m.gguf"
    folders = [adopted(convert_to_gguf(tiny, path, f), tmp_path).model for f in ("Q4_0", "Q8_0")]
    assert folders[0] != folders[1]


def with_divisors(source, path, **rope):
    """Gives the file the table that llama.cpp's converter writes for Llama 3's RoPE."""
    config = transformers.LlamaConfig(head_dim=64, rope_parameters=LLAMA3 | rope)
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
    divisors = (1e4 ** -(np.arange(32) / 32) / scaled).astype(np.float32)
    return edit_gguf(source, path, edit=lambda t: t.update({"rope_freqs.weight": divisors}))


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_llama_3s_rope_is_recovered_from_its_table(tiny_gguf, tmp_path, factor):
    path = with_divisors(tiny_gguf, tmp_path / "m.gguf", factor=factor)
    assert config_for(path, tmp_path).rope_parameters == pytest.approx(LLAMA3 | {"factor": factor})


def test_another_table_for_rope_is_refused(tiny_gguf, tmp_path):
    path = with_divisors(tiny_gguf, tmp_path / "m.gguf", factor=8.0, high_freq_factor=2.0)
    with pytest.raises(ValueError, match="is not Llama 3's scaling"):
        config_for(path, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {}, "has the architecture gpt-oss"),
        ("mixtral", {"data_parallel_size": 2}, "cannot spread over data-parallel ranks"),
        ("llama", {"enable_lora": True}, "does not support enable_lora"),
        ("llama", {"cpu_offload_gb": 2}, "does not support cpu_offload_gb"),
        ("llama", {"load_format": "safetensors"}, "load_format is safetensors"),
        ("llama", {}, "has no vocabulary"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, family, changes, message):
    path = save_gguf(family_model(family), tmp_path / "m.gguf")
    with pytest.raises((OSError, ValueError), match=message):
        adopted(path, tmp_path, **changes)


def test_a_folder_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="is not a GGUF file"):
        adopted(tiny, tmp_path)
