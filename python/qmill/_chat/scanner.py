"""Reads text that is still being written.

Each way of reading is a generator that yields when it needs more text. A parser built from them
reads like one that has the whole text, and gives the same result however the text is cut.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from qmill._chat.finder import Finder

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

WHITE_SPACE = " \t\r\n"
SYMBOLS = "\ud800-\udbff"
"""For a character class: the code points that stand for special tokens."""

_SPACE = re.compile(f"[{WHITE_SPACE}]*")
_finder = functools.cache(Finder)  # The formats have only a few sets of markers.


class MalformedError(Exception):
    """The text does not follow the syntax."""


def discard(text: str) -> None:
    """The sink for text that is not wanted."""


class Scanner:
    """Raises `EOFError` where it needs text after the end.

    A marker in `special` is a special token, and only that token counts as the marker: the same
    characters from other tokens are text. The token is fed as its entry in `symbols`, a lone
    surrogate, which no decoded text can hold. Where it has no meaning, it reads as its own text.
    """

    def __init__(self, special: Iterable[str] = ()) -> None:
        self.symbols = {marker: chr(0xD800 + index) for index, marker in enumerate(special)}
        self.ended = False
        self._spellings = {ord(symbol): marker for marker, symbol in self.symbols.items()}
        self._text = ""
        self._place = 0
        self._record: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text = self._text[self._place :] + text
        self._place = 0

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """What was read since the recording started."""
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self) -> Reading[str]:
        """The next character."""
        while self._place == len(self._text):
            yield from self._wait()
        return self._text[self._place]

    def take(self) -> Reading[str]:
        yield from self.peek()
        return self._advance(self._place + 1)

    def accept(self, *markers: str) -> Reading[str | None]:
        """Reads the first of the markers that comes next, if any does."""
        for marker in markers:
            written = self.symbols.get(marker, marker)
            while (ahead := self._text[self._place : self._place + len(written)]) != written:
                if self.ended or not written.startswith(ahead):
                    break
                yield
            else:
                self._advance(self._place + len(written))
                return marker
        return None

    def expect(self, marker: str) -> Reading[None]:
        if (yield from self.accept(marker)) is None:
            raise EOFError if self.ended else MalformedError

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Passes on text for as long as it matches `characters`, a pattern such as `[a-z]*`."""
        while True:
            match = characters.match(self._text, self._place)
            assert match
            sink(self._advance(match.end()))
            if self._place < len(self._text) or self.ended:
                return
            yield

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, markers: Iterable[str], sink: Sink) -> Reading[str]:
        """Passes on the text up to the next of the markers, reads that, and returns it."""
        written = {self.symbols.get(marker, marker): marker for marker in markers}
        finder = _finder(tuple(written))
        while True:
            place, found = finder.find(self._text, self._place)
            sink(self._advance(len(self._text) if self.ended and not found else place))
            if found:
                self._advance(place + len(found))
                return written[found]
            yield from self._wait()

    def _wait(self) -> Reading[None]:
        if self.ended:
            raise EOFError
        yield

    def _advance(self, place: int) -> str:
        text = self._text[self._place : place]
        self._place = place
        if not text.isascii():
            text = text.translate(self._spellings)
        if self._record is not None:
            self._record.append(text)
        return text
