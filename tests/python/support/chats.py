"""Models that say what a test gives them, in the format of each family."""

import functools
import json
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
import tokenizers

from qmill._chat import Arguments, CallStart, Chat, Content, Query, Reasoning
from qmill._engine import Update
from qmill._text import Tokenizer

EOS = "<|im_end|>"
USER = [{"role": "user", "content": "Go."}]
QUOTE = '<|"|>'
MARKERS = re.findall(
    r"\S+",
    """<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS]
    [THINK] [/THINK] <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
    <|start|> <|channel|> <|constrain|> <|message|> <|end|>""",
)
# Many of these reach across a boundary of the syntax.
WORDS = [
    *("the mi", "ll tu", "rns on", "hm</think>Yes", '{"', '":', '": "', '",', '"}', '"}}', "}}\n"),
    *(">\n", "\n<", "</", "\n</parameter>", "</parameter>\n<", ">{", "}<", "name", "\n\n", ".<"),
    *("true", "null", "é", '\t"', "ion=", "}]", "[{", " to=", "think>", "call:", ":{", "1,"),
]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _envelope(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{_envelope(*call)}\n</tool_call>" for call in calls)


def _xml(calls):
    def parameter(key, value):
        text = value if isinstance(value, str) else dumps(value)
        return f"<parameter={key}>\n{text}\n</parameter>\n"

    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(parameter(*item) for item in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in calls
    )


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma_value(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dumps(value)


def _gemma(calls):
    return "".join(f"<|tool_call>call:{n}{_gemma_value(a)}<tool_call|>" for n, a in calls)


def _harmony(calls):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return "<|start|>assistant".join(header.format(name) + dumps(a) for name, a in calls)


def _listed(opener):
    return lambda calls: f"{opener}[{', '.join(_envelope(*call) for call in calls)}]"


@dataclass(frozen=True)
class Family:
    write_calls: object
    thought: str = "<think>\n{}\n</think>\n\n"
    hint: str = ""

    def write(self, reasoning="", content="", calls=()):
        text = self.thought.format(reasoning) if reasoning else ""
        if content and self.write_calls is _harmony:
            content = f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"
            content += "<|end|><|start|>assistant" if calls else ""
        elif content and calls and self.hint == "<|start_header_id|>":
            content += "<|python_tag|>"
        return text + content + (self.write_calls(calls) if calls else "")


FAMILIES = {
    "hermes": Family(_hermes),
    "qwen-xml": Family(_xml),
    "gemma": Family(_gemma, "<|channel>thought\n{}\n<channel|>"),
    "harmony": Family(_harmony, "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"),
    "mistral": Family(
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(a)}" for name, a in calls),
        "[THINK]{}[/THINK]",
    ),
    "mistral-list": Family(_listed("[TOOL_CALLS]")),
    "granite-3": Family(_listed("<|tool_call|>"), hint="a JSON list"),
    "llama-3": Family(
        lambda calls: "; ".join(_envelope(*call, key="parameters") for call in calls),
        hint="<|start_header_id|>",
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
each_vocabulary = pytest.mark.parametrize("markers", ["special", "added", "absent"])

_TURNS = """{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}
{{ message | tojson }}<|im_end|>{% endfor %}assistant:"""


def template_of(family, ending=""):
    """It shows its format by an example, as real templates do, and prints each message whole."""
    example = FAMILIES[family].write("why", calls=[("f", {"key": "value"})])
    return f"{{# {FAMILIES[family].hint} {example} #}}{_TURNS}{ending}"


def vocabulary(markers="special"):
    """Bytes and `WORDS`. The markers are "special" or "added" tokens, or "absent"."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names = sorted(byte_level.alphabet()) + [byte_level.pre_tokenize_str(w)[0][0] for w in WORDS]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    backend.pre_tokenizer = byte_level
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([EOS, "<|call|>", "<|tool_response>"])
    if markers != "absent":
        (backend.add_special_tokens if markers == "special" else backend.add_tokens)(MARKERS)
    return backend


class Scripted:
    def __init__(self, template, markers="special"):
        backend = vocabulary(markers)
        self.eos = backend.token_to_id(EOS)
        self.tokenizer = Tokenizer(backend, None, frozenset([self.eos]), template, {})
        self.size = backend.get_vocab_size() + 5  # Models pad their vocabularies.
        self.chat = Chat(self.tokenizer, self.size, {self.eos})
        self.ids = {self.chat.token_bytes(i): i for i in range(backend.get_vocab_size())}
        added = (re.escape(token.content) for token in backend.get_added_tokens_decoder().values())
        self._markers = re.compile(f"({'|'.join(added)})".encode())

    def tokens(self, text, rng=None):
        """Cuts at random, or else into the longest tokens. A marker is its token if it has one."""
        ids = []
        for part in self._markers.split(text.encode()):
            place = 0
            while place < len(part):
                pieces = [part[place:end] for end in range(place + 1, len(part) + 1)[:20]]
                pieces = [piece for piece in pieces if piece in self.ids]
                whole = rng is None or self._markers.fullmatch(part)
                piece = pieces[-1] if whole else rng.choice(pieces)
                ids.append(self.ids[piece])
                place += len(piece)
        return ids

    def prepare(self, prompt=USER, **fields):
        return self.chat.prepare(Query(prompt, **fields))[0]

    def say(self, text, rng=None, step=1, finish="stop", **fields):
        """The reply of a model that writes `text`, or these ids. A mask must allow each token."""
        reply = self.prepare(**fields)
        ids = self.tokens(text, rng) if isinstance(text, str) else text
        ids = [*ids, self.eos] if finish == "stop" else ids
        for place, token in enumerate(ids if reply.request.mask else []):
            if token not in self.allowed(reply, ids[place - 1] if place else None):
                raise ForbiddenError(self.tokenizer.decode(ids[: place + 1], special=True))
        return deliver(reply, ids, step, finish)

    def allowed(self, reply, previous):
        bits = np.full(-(-self.size // 32), -1, np.int32)
        reply.request.mask(previous, bits)
        return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()

    def babble(self, rng, limit=600, **fields):
        """The reply of a model that draws at random from what the mask allows."""
        reply, ids = self.prepare(**fields), []
        while len(ids) < limit and self.eos not in ids[-1:]:
            allowed = self.allowed(reply, ids[-1] if ids else None)
            ids.append(rng.choices(allowed, self._weights[allowed].tolist())[0])
        return deliver(reply, ids, 1, "stop" if ids[-1] == self.eos else "length")

    @functools.cached_property
    def _weights(self):
        """Tokens that end something are likelier, so that most replies end."""
        texts = map(self.chat.token_bytes, range(self.size))
        return np.array([30 if re.search(rb'[<>"}\],\[]', text) else 1 for text in texts])


class ForbiddenError(Exception):
    """The mask does not allow the last token of this text."""


@functools.cache
def scripted(family, markers="special", ending=""):
    return Scripted(template_of(family, ending), markers)


def update(tokens, finish=None, logprobs=(), error=""):
    return Update(0, list(tokens), list(logprobs), finish=finish, error=error)


def deliver(reply, ids, step, finish):
    """Checks that a client would rebuild the reply from its events."""
    events = []
    for start in range(0, max(len(ids), 1), step):
        last = start + step >= len(ids)
        events += reply.add(update(ids[start : start + step], finish if last else None))
    calls = []
    for event, following in zip(events, [*events[1:], None], strict=False):
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            assert isinstance(following, Arguments)
            calls.append([event.id, event.name, ""])
        else:
            assert event.text.encode()
            if isinstance(event, Arguments):
                assert event.index == len(calls) - 1
                calls[-1][2] += event.text
    assert reply.text == "".join(e.text for e in events if isinstance(e, Content))
    assert reply.reasoning == "".join(e.text for e in events if isinstance(e, Reasoning))
    assert calls == [[call.id, call.name, call.arguments] for call in reply.tool_calls]
    return reply


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def seeded(*key):
    return random.Random(repr(key))
