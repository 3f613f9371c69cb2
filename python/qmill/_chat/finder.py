"""Looks for any of a few strings in text that comes in pieces."""

import re
from collections.abc import Sequence


class Finder:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        initials = "|".join({re.escape(string[0]) for string in strings})
        self._initial = re.compile(initials or "(?!)")

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """The place of the string that ends first, and that string.

        If there is none, the place from which the text may yet become one. Taking the first to end
        makes the result the same however the text is cut into pieces.
        """
        initial = self._initial.search(text, start)
        if initial is None:
            return len(text), None
        places = ((text.find(string, initial.start()), string) for string in self._strings)
        found = [(place + len(string), place, string) for place, string in places if place >= 0]
        if found:
            return min(found)[1:]
        for candidate in self._initial.finditer(text, initial.start()):
            rest = text[candidate.start() :]
            if any(string.startswith(rest) for string in self._strings):
                return candidate.start(), None
        return len(text), None
