"""Turn markers: the tokens that give a conversation its structure."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tokenizers

CONTROL_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""By convention a token like `<|user|>` is a marker, whichever type its file gives it."""
TAG_SHAPE = re.compile(r"(?=.*[^\W\d])(?=.*[^\w\s\u2581]).+")
"""A word with punctuation, like `<turn>`, `[INST]` or `USER:`."""


class Marker(NamedTuple):
    id: int
    start: int
    end: int


class Markers:
    """Finds some added tokens in a text. There can be thousands, which is slow for one regex."""

    def __init__(self, tokens: Mapping[int, tokenizers.AddedToken]) -> None:
        self.tokens = tokens
        self._ids = {token.content: index for index, token in tokens.items()}
        self._lengths = sorted(set(map(len, self._ids)), reverse=True)
        self._start = re.compile("|".join({re.escape(text[:2]) for text in self._ids}) or "(?!)")
        self.brackets = {
            character for text in self._ids for character in re.findall(r"^[^\w\s]|[^\w\s]$", text)
        }
        """The punctuation that markers start or end with."""

    def find(self, text: str) -> Iterator[Marker]:
        position = 0
        while candidate := self._start.search(text, position):
            start = candidate.start()
            position = start + 1
            for length in self._lengths:
                if (name := text[start : start + length]) in self._ids:
                    position = start + len(name)
                    yield Marker(self._ids[name], start, position)
                    break


class Disguise:
    """Hides characters from a template, for one conversation.

    A hidden character is a run of digits that nobody can guess. Digits survive what templates do to
    text: trimming, changing its case, and quoting it as JSON or Python.
    """

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self.nothing = f"{secrets.randbelow(10**20):020}9999999"
        """Hides the empty text."""
        self._prefix = self.nothing[:20]
        self._characters: dict[str, str] = {}

    def hide_markers(self, value: Any) -> Any:
        """Breaks each marker in the strings of a JSON value."""
        return _map_strings(value, self._without_markers)

    def hide_brackets(self, value: Any) -> Any:
        """Leaves nothing in those strings that could become the start or end of a marker."""
        return _map_strings(value, self._without_brackets)

    def restore(self, text: str) -> str:
        first, *rest = text.replace(self.nothing, "").split(self._prefix)
        # A template that shortens a message may have cut through a hidden character.
        return first + "".join(self._characters.get(part[:7], part[:7]) + part[7:] for part in rest)

    def _hidden(self, character: str) -> str:
        code = f"{ord(character):07}"
        self._characters[code] = character
        return self._prefix + code

    def _without_markers(self, text: str) -> str:
        parts, position = [], 0
        for marker in self._markers.find(text):
            parts += [text[position : marker.start], self._hidden(text[marker.start])]
            position = marker.start + 1
        return "".join([*parts, text[position:]])

    def _without_brackets(self, text: str) -> str:
        for bracket in self._markers.brackets:
            if bracket in text:
                text = text.replace(bracket, self._hidden(bracket))
        return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(key)): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return change(str(value))
