"""Which tokens end an answer."""

import json

import pytest

from qmill._text.stop_ids import read_stop_ids
from support.checkpoints import edit_json
from support.vocabularies import (
    BYTES,
    CONTROL,
    NORMAL,
    USER_DEFINED,
    save_byte_vocabulary,
    save_gguf_vocabulary,
)


@pytest.mark.parametrize("container", ["gguf", "folder"])
@pytest.mark.parametrize(
    ("special", "plain", "stops"),
    [
        (["<bos>", "<eos>"], ["<end_of_turn>", "</s>"], {"<eos>", "<end_of_turn>"}),
        (["</s>", "<|im_start|>", "<|im_end|>"], [], {"</s>", "<|im_end|>"}),
        ([], ["<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>"], {"<|fim_pad|>", "<|file_sep|>"}),
        (["<|end|>", "<|user|>"], [], {"<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], [], {"<|return|>", "<|call|>"}),
        (["<pad>"], ["[EOS]"], set()),
    ],
)
def test_end_tokens_are_known_by_their_text(tmp_path, container, special, plain, stops):
    if container == "gguf":
        types = dict.fromkeys(BYTES, NORMAL) | dict.fromkeys(special, CONTROL)
        path = save_gguf_vocabulary(tmp_path / "m.gguf", types | dict.fromkeys(plain, USER_DEFINED))
    else:
        path = save_byte_vocabulary(tmp_path, special, plain)
    assert {[*BYTES, *special, *plain][token] for token in read_stop_ids(path)} == stops


def test_each_key_of_a_gguf_counts(tmp_path):
    types = dict.fromkeys("abcdefgh", NORMAL)
    keys = {"eos_token_id": 1, "eos_token_ids": [1, 2], "eot_token_id": 4, "fim_sep_token_id": 7}
    assert read_stop_ids(save_gguf_vocabulary(tmp_path / "m.gguf", types, **keys)) == {1, 2, 4, 7}
    with pytest.raises(OSError, match="eos_token_ids is 8, which is no token"):
        read_stop_ids(save_gguf_vocabulary(tmp_path / "n.gguf", types, eos_token_ids=[1, 8]))


def test_each_file_of_a_folder_counts(tmp_path):
    assert read_stop_ids(tmp_path) == set()
    config = {"eos_token_id": -1, "text_config": {"eos_token_id": 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    save_byte_vocabulary(tmp_path, ["<a>"])
    for eos, wanted in [("<a>", 256), ({"content": "<b>"}, 257), ("z", BYTES.index("z"))]:
        stated = {"257": {"content": "<b>"}}
        edit_json(tmp_path / "tokenizer_config.json", eos_token=eos, added_tokens_decoder=stated)
        assert read_stop_ids(tmp_path) == {3, 4, 5, wanted}
