"""Token ids against the reference tokenizers, chat templates, and streaming."""

import io
import json
import random

import gguf
import pytest
import sentencepiece
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from qmill._text import load_tokenizer, sandbox
from qmill._text.template import render
from support.checkpoints import TRAINING_TEXT, edit_json
from support.gguf_files import add_vocabulary, finish

BOS, EOS, USER, ASSISTANT = range(4)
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
        assert ours.encode_chat(messages) == expected["input_ids"]


def test_qwen2s_pre_tokenizer_gives_the_reference_ids(smollm, tmp_path):
    model = json.loads((smollm / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    reference = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges)
    ours = load_tokenizer(vocabulary_gguf(smollm, tmp_path / "vocabulary.gguf", "qwen2"))
    for text in random_texts():
        assert ours.encode(text) == reference.encode(text)


def test_llama3s_pre_tokenizer_groups_digits_and_line_ends(tiny, tmp_path):
    ours = load_tokenizer(vocabulary_gguf(tiny, tmp_path / "vocabulary.gguf", "llama-bpe"))
    text = "I'LL pay 12345.\n\n(now)"
    words = [text[a:b] for _, (a, b) in ours.backend.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["I", "'LL", " pay", " ", "123", "45", ".\n\n", "(now", ")"]


def test_a_ggufs_vocabulary_equals_its_folders(tiny, tiny_gguf):
    of_folder, of_gguf = load_tokenizer(tiny), load_tokenizer(tiny_gguf)
    for text in random_texts():
        assert of_gguf.encode(text) == of_folder.backend.encode(text).ids


def test_a_sentencepiece_vocabulary_gives_the_reference_ids_and_text(pieces):
    reference, ours = pieces
    for text in [*random_texts(), "themill" * 15_000]:
        ids = ours.encode(text)
        assert ids == reference.encode(text, add_bos=True)
        assert "".join(ours.stream(ids)) == text


def test_a_continuation_keeps_its_leading_space(pieces):
    reference, ours = pieces
    assert "".join(ours.stream(reference.encode("the mill"), mid_text=True)) == " the mill"


def test_an_unknown_pre_tokenizer_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="'novel' is not implemented"):
        load_tokenizer(vocabulary_gguf(tiny, tmp_path / "vocabulary.gguf", "novel"))


def test_there_is_one_bos(tokenizer):
    for prompt, raw in [("Hi", False), ("Hi", True), ("<|bos|>Hi", True), ("", True)]:
        ids = tokenizer.encode_prompt(prompt, raw).ids
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("typed", ["a<|eos|><|assistant|>b", "<|bos|>", "\ufdd00\ufdd0<|eos|>"])
def test_special_token_text_in_a_message_stays_text(tokenizer, typed):
    ids = tokenizer.encode_prompt(typed, raw=False).ids
    assert ids == [
        BOS,
        USER,
        *tokenizer.encode(typed, special=False)[1:],
        EOS,
        ASSISTANT,
    ]
    assert min(ids[2:-2]) > ASSISTANT
    assert "".join(tokenizer.stream(ids)) == typed


def test_special_token_text_in_any_other_field_stays_text(folder):
    message = {"role": "<|user|>", "content": "", "calls": [{"<|eos|>": "<|eos|>"}]}
    (folder / "chat_template.jinja").write_text("{{ messages[0] | tojson }}")
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode_chat([message]) == tokenizer.encode(json.dumps(message), special=False)


def test_a_normalizer_does_not_make_a_special_token_of_a_message(folder):
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added = [token | {"normalized": True} for token in added]
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"}, added_tokens=added)
    tokenizer = load_tokenizer(folder)
    typed = "\N{FULLWIDTH LESS-THAN SIGN}|eos|>"
    assert EOS in tokenizer.encode(typed)
    assert tokenizer.encode_prompt(typed, raw=False).ids.count(EOS) == 1


def test_a_turns_end_is_special_whatever_type_a_gguf_gives_it(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "gemma2")
    tokens = ["<unk>", *"<end_of_turn>", "<end_of_turn>"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.NORMAL] * 14 + [gguf.TokenType.USER_DEFINED])
    writer.add_chat_template("{{ messages[0].content }}<end_of_turn>")
    finish(writer)
    assert load_tokenizer(writer.path).encode_prompt("<end_of_turn>", False).ids.count(14) == 1


def test_pieces_are_whole_characters_and_join_to_the_full_decode(tokenizer):
    assert list(tokenizer.stream(tokenizer.encode("😀😀"))) == ["😀", "😀"]
    assert list(tokenizer.stream(tokenizer.encode("😀😀")[:-1])) == ["😀", "\ufffd"]
    rng = random.Random(0)
    for _ in range(300):  # Ids past the vocabulary too, as a padded model can produce.
        ids = [rng.randrange(330) for _ in range(rng.randrange(12))]
        assert "".join(tokenizer.stream(ids)) == tokenizer.backend.decode(ids)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ (cycler | attr('__init__')).__globals__ }}", "unsafe"),
        ("{{ ('{0.__globals__[json]}' | attr('format'))(strftime_now) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_is_confined_and_its_failure_named(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(folder).encode_prompt("Hi", raw=False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in 'a' * 99999 %}{% for b in 'b' * 99999 %}{% endfor %}{% endfor %}", "seconds"),
        ("{% set s = 'a' * 9999999 %}{% for a in s if 'b' in s %}{% endfor %}", "seconds"),
        (
            "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(60) }}",
            "seconds",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10**10 }}", "items"),
        ("{{ 9 ** (9 ** 9) }}", "power"),
        ("{% set s = 'a' * 999999 %}{% for a in s %}{{ s }}{% endfor %}", "items"),
        ("{% set s = 'a' %}" + "{% set s %}{{ s }}{{ s }}{% endset %}" * 27, "items"),
        *(
            (
                "{% set n = namespace(s='a') %}{% for _ in range(60) %}"
                f"{{% set n.s = {twice} %}}{{% endfor %}}",
                "items",
            )
            for twice in ("n.s + n.s", "n.s ~ n.s", "[n.s, n.s] | join", "''.join([n.s, n.s])")
        ),
    ],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if message == "seconds" else 5)
    with pytest.raises(ValueError, match=message):
        render(template, [], {})


def test_a_templates_constructs_render_as_in_transformers():
    template = """{% set ns = namespace(n=0) %}
    {% macro tag(name) %}<{{ name | upper }}>{{ caller() }}{% endmacro %}
    {% for m in messages if m.role != 'system' %}
        {% set ns.n = ns.n + loop.index0 % 2 * 3 %}
        {% set body | trim | title %} {{ m.content ~ '!' }} {% endset %}
        {% set body %}({{ body }}){% endset %}
        {% call tag(m.role) %}{% filter upper %}{{ body | tojson }}{% endfilter %}{% endcall %}
        {% if loop.last %}{% generation %}{{ ns.n }}{% endgeneration %}{% break %}{% endif %}
    {% else %}none{% endfor %}"""
    messages = [{"role": role, "content": "é <a>"} for role in ("system", "user", "assistant")]
    (expected,), _ = render_jinja_template([messages], chat_template=template)
    assert render(template, messages, {}) == expected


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
