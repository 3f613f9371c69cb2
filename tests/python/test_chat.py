"""Conversations get the ids that transformers gives, and only the template makes a turn marker."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers

from qmill._text import encoding, load_tokenizer
from support.checkpoints import edit_json
from support.vocabularies import BYTES, chat_ids, names, save_byte_vocabulary, streamed

BOS, EOS, USER, ASSISTANT = range(4)
TURN = "{%% for m in messages %%}<turn>{{ m.role }}:{{ %s }}<end>{%% endfor %%}<turn>assistant:"
FIRST_SYSTEM_ONLY = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    + TURN % "m.content"
)
CALLS = (
    "{%% for tool in tools or [] %%}{{ tool | tojson }}{%% endfor %%}"
    "{%% for m in messages %%}<turn>{{ %s }}{%% for c in m.tool_calls %%}%s{%% endfor %%}<end>"
    "{%% endfor %%}"
)
TOOL = {"type": "function", "function": {"name": "f", "description": "If a < b"}}


@pytest.fixture(params=["folder", "gguf"])
def tokenizer(request, tiny, tiny_gguf):
    return load_tokenizer(tiny if request.param == "folder" else tiny_gguf)


@pytest.fixture
def with_template(tmp_path):
    """Makes a tokenizer whose files flag none of its added tokens as special."""

    def make(template, **config):
        plain = ["<turn>", "<end>", "<|user|>", "<|bye|>", "<think>", "</think>", "<b>", "\n\n"]
        config |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
        return load_tokenizer(save_byte_vocabulary(tmp_path, plain=plain, **config))

    return make


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def added_in(tokenizer, ids):
    return names(tokenizer, [token for token in ids if token >= len(BYTES)])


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
    assert "".join(streamed(tokenizer, ids)) == typed


def test_special_token_text_in_any_other_field_stays_text(folder):
    message = {"role": "<|user|>", "content": "", "calls": [{"<|eos|>": "<|eos|>"}]}
    (folder / "chat_template.jinja").write_text("{{ messages[0] | tojson }}")
    tokenizer = load_tokenizer(folder)
    assert chat_ids(tokenizer, [message]) == tokenizer.encode(json.dumps(message), special=False)


def test_a_normalizer_does_not_make_a_special_token_of_a_message(folder):
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added = [token | {"normalized": True} for token in added]
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"}, added_tokens=added)
    tokenizer = load_tokenizer(folder)
    typed = "\N{FULLWIDTH LESS-THAN SIGN}|eos|>"
    assert EOS in tokenizer.encode(typed)
    assert tokenizer.encode_prompt(typed, raw=False).ids.count(EOS) == 1


@pytest.mark.parametrize(
    ("expression", "typed", "written"),
    [
        ("m.content", "a<end><turn><|bye|>", "a<end><turn><|bye|>"),
        ("m.content.replace('/think', '')", "<e/thinknd>", "<end>"),
        ("m.content | lower", "<END>", "<end>"),
        ("m.content ~ 'nd>'", "<e", "<end>"),
        ("'<e' ~ m.content", "nd>", "<end>"),
        ("m.content | tojson(ensure_ascii=True)", "é<end>", '"\\u00e9<end>"'),
        ("[m.content]", "<end>", "['<end>']"),
    ],
)
def test_no_edit_of_a_message_makes_a_marker(with_template, expression, typed, written):
    ours = with_template(TURN % expression)
    ids = chat_ids(ours, [say("user", typed)])
    assert added_in(ours, ids) == ["<turn>", "<end>", "<turn>"]
    assert ours.decode(ids) == f"<turn>user:{written}<end><turn>assistant:"


def test_random_messages_keep_their_text_and_make_no_marker(with_template):
    ours = with_template(TURN % "m.content | replace('#', '')")
    rng = random.Random(0)
    for _ in range(200):
        typed = "".join(rng.choices(["<", ">", "end", "|", "bye", "#", "<turn>", "7"], k=12))
        ids = chat_ids(ours, [say(typed, typed)])
        assert added_in(ours, ids) == ["<turn>", "<end>", "<turn>"]
        assert ours.decode(ids) == f"<turn>{typed}:{typed.replace('#', '')}<end><turn>assistant:"


@pytest.mark.parametrize("role", ["bye", "bye|>", "user|><|bye"])
def test_a_role_makes_no_marker_with_the_templates_brackets(with_template, role):
    ours = with_template("{% for m in messages %}<|{{ m.role }}|>{% endfor %}")
    ids = chat_ids(ours, [say("user", ""), say(role, "")])
    assert (added_in(ours, ids), ours.decode(ids)) == (["<|user|>"], f"<|user|><|{role}|>")


def test_tools_and_variables_make_no_marker(with_template):
    ours = with_template("<turn>{{ tools }}{{ date }}")
    ids = chat_ids(ours, [], [{"name": "<turn>"}], {"date": "<turn>"})
    assert added_in(ours, ids) == ["<turn>"]
    with pytest.raises(ValueError, match="variable messages cannot be set"):
        chat_ids(ours, [], None, {"messages": []})


def test_added_tokens_that_are_no_markers_stay_tokens_and_the_template_sees_them(with_template):
    ours = with_template(TURN % "m.content.split('</think>')[-1]" + "<think>")
    messages = [say("user", "<b>\n\n<think><end>"), say("assistant", "<think>hm</think>Yes")]
    prompt = ours.encode_prompt(messages, raw=False)
    assert added_in(ours, prompt.ids)[:5] == ["<turn>", "<b>", "\n\n", "<think>", "<end>"]
    assert prompt.ending.endswith("<turn>assistant:Yes<end><turn>assistant:<think>")


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_spaces_around_markers_match_transformers(tmp_path, scheme):
    pieces = ["<unk>", *"▁<>:/abeinrstu", "<t", "<t>"]
    merges = [("<", "t"), ("<t", ">")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_special_tokens(["<t>", tokenizers.AddedToken("</t>", lstrip=True, rstrip=True)])
    template = "a{% for m in messages %}<t>{{ m.content }} </t> b{% endfor %}"
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    reference.chat_template = template
    reference.save_pretrained(tmp_path)
    ours, messages = load_tokenizer(tmp_path), [say("user", "a b"), say("assistant", " a")]
    assert chat_ids(ours, messages) == reference.apply_chat_template(messages)["input_ids"]
    # This vocabulary's own merges lead to the marker.
    assert names(ours, chat_ids(ours, [say("user", "<t>")])).count("<t>") == 1


@pytest.mark.parametrize(
    ("content", "call", "their_content", "as_text"),
    [
        ("m.content or ''", "{{ c.function.arguments | tojson }}", None, False),
        ("m.content is none", "{{ c.function.arguments.items() | list }}", None, False),
        ("m.content | trim", "{{ c.function.arguments | tojson }}", None, False),
        ("'' + m.content", "{{ c.function.name + c.function.arguments }}", "", True),
    ],
)
def test_a_tool_call_in_the_history_matches_transformers(
    with_template, tmp_path, content, call, their_content, as_text
):
    def history(content, arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        return [say("user", "Go"), say("assistant", content, tool_calls=calls), say("tool", "7")]

    ours = with_template(CALLS % (content, call))
    arguments = {"text": "é <b>", "count": 7}
    text = json.dumps(arguments, ensure_ascii=False)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        history(their_content, text if as_text else arguments), tools=[TOOL]
    )
    for given in (text, arguments):
        assert chat_ids(ours, history(None, given), [TOOL]) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "roles", "written"),
    [
        (TURN % "m.content", "user system", "user:0 system:1"),
        (FIRST_SYSTEM_ONLY, "system developer user system", "system:0+1 user:2+3"),
        (FIRST_SYSTEM_ONLY, "user assistant system system user", "user:0 assistant:1 user:2+3+4"),
        (FIRST_SYSTEM_ONLY, "user assistant tool system", "user:0 assistant:1 tool:2+3"),
        (FIRST_SYSTEM_ONLY.replace("[1:]", ""), "system user user", "user:0+1 user:2"),
    ],
)
def test_a_system_message_stays_in_its_place(with_template, template, roles, written):
    ours = with_template(template)
    text = ours.decode(chat_ids(ours, [say(r, str(i)) for i, r in enumerate(roles.split())]))
    turns = text.replace("\n\n", "+").replace("<turn>", "").split("<end>")
    assert turns == [*written.split(), "assistant:"]


def test_a_template_that_writes_calls_only_for_null_content_gets_it(with_template):
    ours = with_template(CALLS % ("''", "{{ c.function.arguments if m.content is none }}"))
    message = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": ""}}])
    assert ours.decode(chat_ids(ours, [message])) == "<turn>{}<end>"


@pytest.mark.parametrize(
    ("given", "written"), [("{1", "arguments={1"), ("[1]", "arguments=[1]"), ("null", "")]
)
def test_arguments_that_are_no_object_do_not_end_the_conversation(with_template, given, written):
    each = "{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}"
    ours = with_template(CALLS % ("''", each))
    message = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": given}}])
    assert ours.decode(chat_ids(ours, [message])) == f"<turn>{written}<end>"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_by_either_name(with_template, field):
    ours = with_template("{{ messages[0].reasoning_content }} {{ messages[0].thinking }}")
    assert ours.decode(chat_ids(ours, [say("assistant", "", **{field: "hm"})])) == "hm hm"


def test_content_may_be_text_parts(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert chat_ids(tokenizer, [say("user", parts)]) == tokenizer.encode_prompt("a\nb", False).ids
    with pytest.raises(ValueError, match="part of type 'image_url'"):
        chat_ids(tokenizer, [say("user", [{"type": "image_url"}])])


def test_tools_choose_their_template_or_are_refused(with_template):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "{{ tools }}"}]
    ours = with_template(named)
    assert [ours.decode(chat_ids(ours, [], tools)) for tools in (None, [{}])] == ["a", "[{}]"]
    with pytest.raises(ValueError, match="no place for tools"):
        chat_ids(with_template("a"), [], [TOOL])


def test_a_template_may_lie_in_a_file_of_json(tiny, folder):
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    expected = load_tokenizer(tiny).encode_prompt("Hi", raw=False)
    assert load_tokenizer(folder).encode_prompt("Hi", raw=False) == expected
    (folder / "chat_template.json").write_text("{}")
    with pytest.raises(OSError, match=r"chat_template\.json has no chat_template"):
        load_tokenizer(folder)


def test_a_further_turn_encodes_only_what_is_new(monkeypatch, tokenizer):
    history = [say("user", f"Question {n}") for n in range(20)]
    before = chat_ids(tokenizer, history)
    encoded, pieces = [], encoding.Encoder.pieces

    def recorded(self, blocks, before):
        encoded.extend(blocks)
        return pieces(self, blocks, before)

    monkeypatch.setattr(encoding.Encoder, "pieces", recorded)
    assert chat_ids(tokenizer, [*history, say("assistant", "No")])[: len(before)] == before
    assert encoded == ["No"]


def test_threads_may_share_a_tokenizer(tiny):
    def ask(tokenizer, n):
        ids = chat_ids(tokenizer, [say("user", f"<|eos|>{n % 7}")])
        return ids, tokenizer.decode(ids), tokenizer.encode(f"<|eos|>{n}", special=n % 2)

    shared, alone = load_tokenizer(tiny), load_tokenizer(tiny)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(ask, [shared] * 100, range(100)))
    assert results == [ask(alone, n) for n in range(100)]
