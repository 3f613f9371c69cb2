"""What one reply may consist of. The parser reads by it, and the grammar enforces it."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qmill._chat.formats import GEMMA_QUOTE, PLAIN, ChannelCall, Format, NamedCall, ReasoningTags
from qmill._chat.tools import Tool


@dataclass(frozen=True)
class Outline:
    format: Format = PLAIN
    tags: ReasoningTags | None = None
    reasoning: Literal["open", "optional", "none"] = "none"
    """Whether the prompt has opened the reasoning, or the model may open it."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    parallel_calls: bool = True
    schema: Mapping[str, Any] | None = None

    @functools.cached_property
    def constrained(self) -> bool:
        """A grammar applies, so the parser makes no allowance for a model's slips."""
        strict = any(tool.strict for tool in self.tools.values())
        return strict or self.must_call or self.schema is not None

    @property
    def markers(self) -> list[str]:
        """The parts of the syntax that a vocabulary may have as special tokens."""
        call = self.format.call
        markers = [self.tags.opener, self.tags.closer] if self.tags else []
        if isinstance(call, ChannelCall):
            markers += dataclasses.astuple(call)
        elif self.tools:
            markers += [self.format.opener, self.format.closer]
            if isinstance(call, NamedCall):
                markers += [call.after, call.id_marker, GEMMA_QUOTE]
        return [marker for marker in markers if marker]
