"""Token ids and text against the reference tokenizers."""

import io
import itertools
import json
import random
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers

import qmill
from qmill._text import encoding, load_tokenizer
from support.checkpoints import TRAINING_TEXT, edit_json
from support.gguf_files import add_vocabulary, finish
from support.vocabularies import (
    BYTES,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    chat_ids,
    names,
    save_byte_vocabulary,
    save_gguf_vocabulary,
    streamed,
)

BOS = 0
FRAGMENTS = [
    *TRAINING_TEXT.split(),
    *[" ", "  ", "\n", "\n\n", "\r\n", "\t", "'S", "'ll", "!?", "3.14", "½", "٣", "_x"],
    *["é", "e\u0301", "Привет", "日本語", "😀", "👩‍🔬", "\ufffd", "\u00a0"],
]


def random_texts(count=200):
    rng = random.Random(0)
    for _ in range(count):
        yield "".join(
            rng.choice(["", " "]) + rng.choice(FRAGMENTS) for _ in range(rng.randrange(12))
        )


def vocabulary_gguf(folder, path, pre):
    writer = gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, folder, pre)
    finish(writer)
    return path


@pytest.fixture(params=["folder", "gguf"])
def tokenizer(request, tiny, tiny_gguf):
    return load_tokenizer(tiny if request.param == "folder" else tiny_gguf)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A model that SentencePiece trained with Llama 2's settings, and ours from its GGUF."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TRAINING_TEXT]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(reference.vocab_size())
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
    kinds += [
        gguf.TokenType.BYTE if reference.is_byte(i) else gguf.TokenType.NORMAL for i in ids[3:]
    ]

    path = tmp_path_factory.mktemp("pieces") / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([reference.id_to_piece(i) for i in ids])
    writer.add_token_scores([reference.get_score(i) for i in ids])
    writer.add_token_types(kinds)
    writer.add_bos_token_id(reference.bos_id())
    finish(writer)
    return reference, load_tokenizer(path)


def test_a_real_vocabulary_gives_the_reference_ids(smollm, tmp_path):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(smollm)
    messages = [{"role": "user", "content": "Is 2024 a leap year?\n"}]
    for path in (
        smollm,
        vocabulary_gguf(smollm, tmp_path / "vocabulary.gguf", "smollm"),
    ):
        ours = load_tokenizer(path)
        for text in [*random_texts(), "a" * 100_000, "x<|im_end|>y"]:
            assert ours.encode(text) == reference.encode(text)
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)
        assert chat_ids(ours, messages) == expected["input_ids"]


def test_qwen2s_pre_tokenizer_gives_the_reference_ids(smollm, tmp_path):
    model = json.loads((smollm / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    reference = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges)
    ours = load_tokenizer(vocabulary_gguf(smollm, tmp_path / "vocabulary.gguf", "qwen2"))
    for text in random_texts():
        assert ours.encode(text) == reference.encode(text)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", "I|'LL| payNow| |123|45|.\n\n|(ok|)"),
        ("smaug-bpe", "I|'LL| payNow| |123|45|.\n\n|(ok|)"),
        ("falcon3", "I|'LL| payNow| |123|45|.\n\n|(ok|)"),
        ("gpt-4o", "I'LL| pay|Now| |123|45|.\n\n|(ok|)"),
        ("pixtral", "I|'LL| pay|Now| |1|2|3|4|5|.\n\n|(ok|)"),
        ("tekken-num3", "I|'LL| pay|Now| |12|345|.\n\n|(ok|)"),
        ("seed-coder", "I|'LL| payNow| |1|2|3|4|5|.|\n\n|(ok|)"),
        ("deepseek-coder", "I|'|LL| payNow| |1|2|3|4|5|.|\n|\n|(|ok|)"),
        ("deepseek-llm", "I|'|LL| payNow| |1|2|3|4|5|.|\n|\n|(|ok|)"),
        ("deepseek-v3", "I|'LL| payNow| |123|45|.\n\n|(ok|)"),
        ("viking", "I'LL| payNow| |1|2|3|4|5|.\n\n(|ok|)"),
    ],
)
def test_a_pre_tokenizer_cuts_as_its_makers_do(tiny, tmp_path, pre, words):
    backend = load_tokenizer(vocabulary_gguf(tiny, tmp_path / "vocabulary.gguf", pre)).backend
    text = words.replace("|", "")
    assert (
        "|".join(text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)) == words
    )


def test_a_ggufs_vocabulary_equals_its_folders(tiny, tiny_gguf):
    of_folder, of_gguf = load_tokenizer(tiny), load_tokenizer(tiny_gguf)
    for text in random_texts():
        assert of_gguf.encode(text) == of_folder.backend.encode(text).ids


def test_a_sentencepiece_vocabulary_gives_the_reference_ids_and_text(pieces):
    reference, ours = pieces
    for text in [*random_texts(), "themill" * 15_000]:
        ids = ours.encode(text)
        assert ids == reference.encode(text, add_bos=True)
        assert "".join(streamed(ours, ids)) == text


def test_a_continuation_keeps_its_leading_space(pieces):
    reference, ours = pieces
    assert "".join(streamed(ours, reference.encode("the mill"), mid_text=True)) == " the mill"


def test_an_unknown_pre_tokenizer_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="'novel' is not implemented"):
        load_tokenizer(vocabulary_gguf(tiny, tmp_path / "vocabulary.gguf", "novel"))


def test_there_is_one_bos(tokenizer):
    for prompt, raw in [("Hi", False), ("Hi", True), ("<|bos|>Hi", True), ("", True)]:
        ids = tokenizer.encode_prompt(prompt, raw).ids
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_pieces_are_whole_characters_and_join_to_the_full_decode(tokenizer):
    assert streamed(tokenizer, tokenizer.encode("😀😀")) == ["😀", "😀"]
    assert streamed(tokenizer, tokenizer.encode("😀😀")[:-1]) == ["😀", "\ufffd"]
    rng = random.Random(0)
    for _ in range(300):  # Ids past the vocabulary too, as a padded model can produce.
        ids = [rng.randrange(330) for _ in range(rng.randrange(12))]
        assert "".join(streamed(tokenizer, ids)) == tokenizer.backend.decode(ids)


def test_merges_may_be_strings_or_pairs(tiny, folder):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    joined = [" ".join([left, right]) for left, right in model["merges"]]
    edit_json(folder / "tokenizer.json", model=model | {"merges": joined})
    assert load_tokenizer(folder).encode(TRAINING_TEXT) == load_tokenizer(tiny).encode(
        TRAINING_TEXT
    )


def test_a_bos_token_that_the_vocabulary_lacks_is_named(folder):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<s>")
    with pytest.raises(OSError, match="bos_token '<s>' is not in"):
        load_tokenizer(folder)


def test_truncation_left_in_a_tokenizer_does_not_cut_the_prompt(tiny, folder):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert load_tokenizer(folder).encode(TRAINING_TEXT) == load_tokenizer(tiny).encode(
        TRAINING_TEXT
    )


def test_a_long_text_is_encoded_in_pieces_with_the_same_ids(monkeypatch, smollm, pieces):
    monkeypatch.setattr(encoding, "PIECE_LENGTH", 200)
    text = "<|im_end|></s>".join(random_texts(2000))
    for ours in (load_tokenizer(smollm), pieces[1]):
        assert len(list(encoding.Encoder(ours.backend).pieces([text]))) > 100
        whole = ours.backend.encode(text, add_special_tokens=False).ids
        assert ours.encode(text)[ours.bos_id is not None :] == whole
        assert list(ours.encode_blocks(text)) == ours.encode(text)  # A character at a time.


def test_a_text_is_read_only_as_far_as_its_ids_are_wanted(tokenizer):
    ids = tokenizer.encode_blocks(itertools.repeat(TRAINING_TEXT))
    assert list(itertools.islice(ids, 20)) == tokenizer.encode(TRAINING_TEXT)[:20]
    with pytest.raises(ValueError, match="with no end of a word"):
        tokenizer.encode_blocks(itertools.repeat("a" * 1000))


def test_a_replacement_character_streams_at_once(tokenizer, pieces):
    for ours in (tokenizer, pieces[1]):
        assert streamed(ours, ours.encode("\ufffd" * 50)) == ["\ufffd"] * 50


def test_a_decoder_holds_back_only_half_a_character(tokenizer):
    decoder = tokenizer.decoder(special=True)
    steps = [decoder.step(token) for token in tokenizer.encode("é<|eos|>é")[:-1]]
    assert (steps, decoder.finish()) == (["<|bos|>", "", "é", "<|eos|>", ""], "\ufffd")


def test_an_added_token_decodes_to_its_own_text(tmp_path):
    added = ["<café>", "Ġx", "a b", "\n\n", "<日本>"]
    types = dict.fromkeys([*BYTES, "ab"], NORMAL) | dict.fromkeys(added, USER_DEFINED)
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"]}
    file = save_gguf_vocabulary(tmp_path / "m.gguf", types | {"[PAD262]": UNUSED}, **keys)
    for ours in map(load_tokenizer, (file, save_byte_vocabulary(tmp_path, plain=added))):
        assert [ours.decode(ours.encode(text)[:1]) for text in added] == added
        assert ours.decode([262]) == ""


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens_decoder": {"257": {"content": "<think>", "special": False}}},
        {"added_tokens_decoder": {"256": {"content": "<x>", "lstrip": True, "special": True}}},
    ],
)
def test_tokens_that_only_the_configuration_states_match_transformers(tmp_path, files):
    save_byte_vocabulary(tmp_path, ["<x>"], tokenizer_class="PreTrainedTokenizerFast", **files)
    text = "a <think> b <x>"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert load_tokenizer(tmp_path).encode(text) == expected


def test_a_stated_token_gets_its_stated_id(tmp_path):
    save_byte_vocabulary(tmp_path, ["<reserved>"])
    (tmp_path / "added_tokens.json").write_text('{"<renamed>": 256, "<far>": 300}')
    ours = load_tokenizer(tmp_path)
    assert ours.encode("<far><renamed>") == [300, 256]
    assert ours.decode(range(256, 302)) == "<renamed><far>"


def test_a_marker_is_matched_whole_whatever_type_a_gguf_gives_it(tmp_path):
    tags = ["<|im_start|>", "<turn>", "<end_of_turn>"]
    types = {"<unk>": UNKNOWN} | dict.fromkeys(["▁", *tags], NORMAL)
    file = save_gguf_vocabulary(tmp_path / "m.gguf", types, template="<turn>")
    ours = load_tokenizer(file)
    assert names(ours, ours.encode("".join(tags))) == tags


def test_ollamas_gemma_gives_the_makers_ids(tmp_path):
    """It has no template and no `add_space_prefix`, and more tokens than the embedding has rows."""
    normal = ["▁", "▁▁", "▁▁▁", "\n", "\n\n", "<b>", "<start_of_turn>", "<end_of_turn>", "▁u"]
    types = {"<unk>": UNKNOWN, "<bos>": CONTROL} | dict.fromkeys([*normal, *"usermodl<>"], NORMAL)
    file = save_gguf_vocabulary(
        tmp_path / "m.gguf",
        types | {"<mod>": USER_DEFINED},
        "gemma3",
        rows=np.zeros((len(types), 1), np.float32),
        bos_token_id=1,
        add_padding_token=False,
    )
    ours = load_tokenizer(file)
    assert names(ours, ours.encode_prompt("u u   u\n\n<b><mod>", raw=False).ids) == [
        *["<bos>", "<start_of_turn>", *"user\n", "u", "▁u", "   ", "u", "\n\n", "<b>", *"<mod>"],
        *["<end_of_turn>", "\n", "<start_of_turn>", *"model\n"],
    ]


@pytest.mark.parametrize("keys", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4_follows_its_merges_after_bos_in_llama_cpps_and_ollamas_files(tmp_path, keys):
    types = {"<unk>": UNKNOWN, "<bos>": CONTROL} | dict.fromkeys(["ab", "bc", *"abc"], NORMAL)
    keys = keys | {"merges": ["b c", "a b"], "bos_token_id": 1, "add_bos_token": False}
    ours = load_tokenizer(save_gguf_vocabulary(tmp_path / "m.gguf", types, "gemma4", **keys))
    assert names(ours, ours.encode("abc")) == ["<bos>", "a", "bc"]


def test_a_folder_of_gemma4_starts_a_text_with_bos(tmp_path):
    save_byte_vocabulary(tmp_path, ["<bos>"], bos_token="<bos>", add_bos_token=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_unified"}))
    ours = load_tokenizer(tmp_path)
    assert names(ours, ours.encode("a")) == ["<bos>", "a"]


def test_a_model_needs_no_file_once_it_is_loaded(tiny, folder):
    model = qmill.Model(folder, "cpu")
    shutil.rmtree(folder)
    expected = "".join(qmill.Model(tiny, "cpu").generate("Hi", 8, 0))
    assert "".join(model.generate("Hi", 8, 0)) == expected


def test_a_model_without_a_tokenizer_fails_only_for_text(tiny, folder):
    (folder / "tokenizer.json").unlink()
    model = qmill.Model(folder, "cpu")
    shutil.copy(tiny / "tokenizer.json", folder)
    np.testing.assert_array_equal(model.logits([1, 2]), qmill.Model(tiny, "cpu").logits([1, 2]))
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        model.generate("Hi")
