"""What the responses and messages APIs share: an answer that is a list of blocks."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json

from qmill._chat import Arguments, CallStart, Event, Reply
from qmill._server.apis.base import Frame, Writer
from qmill._server.errors import Json
from qmill._server.served import Served


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call."""

    index: int
    first: Event
    pieces: list[str] = field(default_factory=list)
    cut: bool = False
    """The answer ran out of tokens within it."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """Those of a call that was cut, as far as they go. A malformed call has none."""
        try:
            value = from_json(self.text, allow_partial=self.cut, allow_inf_nan=False)
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}


class BlockWriter(Writer):
    """The whole answer is what its stream leaves behind, so the two cannot differ."""

    def __init__(self, served: Served, replies: Sequence[Reply], id_prefix: str) -> None:
        super().__init__(served, replies, id_prefix)
        (self.reply,) = replies
        self._block: Block | None = None

    @abc.abstractmethod
    def open(self, block: Block) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def extend(self, block: Block, text: str) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def close(self, block: Block) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def conclude(self) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def snapshot(self) -> Json:
        """The answer with the blocks that are closed."""

    def add(self, choice: int, events: Sequence[Event]) -> Iterator[Frame]:
        for event in events:
            block = self._block
            if block is None or not _continues(block, event):
                if block:
                    yield from self.close(block)
                block = self._block = Block(block.index + 1 if block else 0, event)
                yield from self.open(block)
            if not isinstance(event, CallStart):
                block.pieces.append(event.text)
                yield from self.extend(block, event.text)

    def end(self) -> Iterator[Frame]:
        if self._block:
            self._block.cut = self.reply.finish_reason == "length"
            yield from self.close(self._block)
        yield from self.conclude()

    def whole(self, events: Mapping[int, Sequence[Event]]) -> Json:
        for _ in itertools.chain(self.add(0, events[0]), self.end()):
            pass
        return self.snapshot()


def _continues(block: Block, event: Event) -> bool:
    if isinstance(block.first, CallStart):
        return isinstance(event, Arguments)
    return type(event) is type(block.first)
