"""From a conversation to token ids. Only the template makes a turn marker."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import tokenizers

from qmill._text.encoding import LiteralEncoder
from qmill._text.markers import CONTROL_SHAPE, TAG_SHAPE, Disguise, Marker, Markers
from qmill._text.messages import Messages, translated
from qmill._text.probes import Probe
from qmill._text.template import TemplateError, render

Tools = Sequence[Mapping[str, Any]]

_ROLES = ("system", "user", "assistant", "tool")
# A model writes these within its turn, and templates look for them in its earlier answers.
_REASONING_TAG = re.compile("think|thought|channel", re.IGNORECASE)
_ENDING_LENGTH = 256
_CACHED_CHARACTERS = 1 << 23
_ENTRY_CHARACTERS = 256  # What an entry of the cache costs beside its text.


class _RecentTexts:
    """The ids of the texts last seen, so that each turn of a conversation is encoded once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, array[int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, text: str) -> "array[int] | None":
        with self._lock:
            if text in self._entries:
                self._entries.move_to_end(text)
            return self._entries.get(text)

    def put(self, text: str, ids: "array[int]") -> None:
        with self._lock:
            if self._entries.setdefault(text, ids) is ids:
                self._characters += len(text) + _ENTRY_CHARACTERS
            while self._characters > _CACHED_CHARACTERS:
                self._characters -= len(self._entries.popitem(last=False)[0]) + _ENTRY_CHARACTERS


class ChatEncoder:
    """One chat template with a vocabulary. `reserved` are the tokens known to be markers."""

    def __init__(
        self,
        source: str,
        backend: tokenizers.Tokenizer,
        reserved: Set[int],
        token_names: Mapping[str, str],
    ) -> None:
        self._source = source
        self._token_names = token_names
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        self._probe = Probe(source, {**self._defaults, **token_names})
        self._dialect = self._probe.dialect()

        turns = self._probe.turns()

        def is_marker(text: str) -> bool:
            written = text in turns and TAG_SHAPE.fullmatch(text)
            return bool(
                CONTROL_SHAPE.fullmatch(text) or (written and not _REASONING_TAG.search(text))
            )

        added = backend.get_added_tokens_decoder().items()
        self._markers = Markers({i: t for i, t in added if i in reserved or is_marker(t.content)})
        self._encoder = LiteralEncoder(backend, self._markers.tokens.keys())
        self._recent = _RecentTexts()

    def encode(
        self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any]
    ) -> tuple[list[int], str]:
        """The ids, and the end of the text."""
        if taken := variables.keys() & {"messages", "tools", *self._token_names}:
            raise ValueError(f"the chat template's variable {min(taken)} cannot be set")
        if tools and "tools" not in self._source:
            raise ValueError("the model's chat template has no place for tools")
        disguise = Disguise(self._markers)
        try:
            conversation = translated(messages, self._dialect)
            given = {**variables, "messages": conversation, "tools": tools or None}
            text, markers = self._render(given, disguise)
        except RecursionError:
            raise ValueError("the conversation is nested too deeply") from None
        except TemplateError as error:
            raise TemplateError(disguise.restore(str(error))) from None

        ids: list[int] = []
        last = None
        for marker in [*markers, None]:
            stretch = disguise.restore(text[last.end if last else 0 : marker and marker.start])
            if last and self._markers.tokens[last.id].rstrip:
                stretch = stretch.lstrip()
            if marker and self._markers.tokens[marker.id].lstrip:
                stretch = stretch.rstrip()
            ids += self._encode_stretch(stretch, after_marker=last is not None)
            ids += [marker.id] if marker else []
            last = marker
        return ids, disguise.restore(text)[-_ENDING_LENGTH:]

    def _render(self, given: dict[str, Any], disguise: Disguise) -> tuple[str, list[Marker]]:
        """The text, in which all that reads as a marker is the template's own.

        A template can make a marker of text that held none: by cutting from it, changing its case
        or joining it to other text. That cannot happen with every bracket hidden, but then the
        template does not see the tags that it looks for. So it renders both, and the text with
        brackets counts if it has the same markers.
        """
        visible = disguise.hide_markers(given)
        guarded = disguise.hide_brackets(visible)
        for message in guarded["messages"]:  # A template may put its own brackets around a role.
            if message["role"] not in _ROLES and not self._probe.names_role(message["role"]):
                message["role"] += disguise.nothing

        text, markers = self._render_once(visible)
        if guarded != visible:
            safe_text, safe_markers = self._render_once(guarded)
            if [marker.id for marker in markers] != [marker.id for marker in safe_markers]:
                return safe_text, safe_markers
        return text, markers

    def _render_once(self, given: dict[str, Any]) -> tuple[str, list[Marker]]:
        text = render(self._source, {**self._defaults, **self._token_names, **given})
        return text, list(self._markers.find(text))

    def _encode_stretch(self, text: str, after_marker: bool) -> Sequence[int]:
        before = self._encoder.any_token if after_marker else ""
        ids = self._recent.get(before + text)
        if ids is None:
            ids = array("i")
            for piece in self._encoder.pieces([text], before):
                ids.extend(piece)
            self._recent.put(before + text, ids)
        return ids
