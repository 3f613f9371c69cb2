"""Which tokens a grammar allows next, from llguidance."""

import dataclasses
import functools
import importlib.metadata
import json
import re
import threading
import time
from collections.abc import Mapping, Set
from pathlib import Path

import llguidance
import numpy as np
import numpy.typing as npt

from qmill._chat import schemas
from qmill._chat.grammar import MAX_SCHEMA_BYTES, grammars_of
from qmill._chat.outline import Outline
from qmill._printable import printable
from qmill._sandbox import LimitError, Sandbox
from qmill._text import Tokenizer

# The defaults bound the work of compiling and of each step. Verbose errors quote the model's text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Every request waits for the masks of a step. A grammar may take this much CPU time for a token on
# average, which is over twice what free text takes, and run this far ahead of that average.
_SECONDS_A_TOKEN = 0.005
_SECONDS_AHEAD = 1.0
_MAX_REASON = 300
# llguidance cites a place in our grammar, which the client has never seen.
_CITATION = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)

_trials = Sandbox(Path(__file__).with_name("trial.py"), max_seconds=2, max_bytes=1 << 29)


class BusyError(RuntimeError):
    """Too many grammars wait to be compiled."""


class Mask:
    """The `mask` of one request: a token is allowed if any of the matchers allows it.

    The matchers are shared, so it copies them, but only when the request starts to run.
    """

    def __init__(self, matchers: list[llguidance.LLMatcher]) -> None:
        self._matchers = matchers
        self._seconds_left = _SECONDS_AHEAD
        self.has_refused = False

    def __call__(self, token: int | None, bits: npt.NDArray[np.int32]) -> None:
        if reason := self._fill(token, bits):
            self.has_refused = True
            raise _refusal(reason)

    def _fill(self, token: int | None, bits: npt.NDArray[np.int32]) -> str | None:
        """Returns the reason if the grammar cannot go on."""
        start = time.thread_time()
        if token is None:
            self._matchers = [matcher.deep_copy() for matcher in self._matchers]
        else:
            if len(self._matchers) > 1:
                self._matchers = [m for m in self._matchers if m.validate_tokens([token])]
            for matcher in self._matchers:
                if not matcher.is_stopped():  # With `ignore_eos`, stop tokens follow each other.
                    matcher.consume_token(token)
        bits[:] = 0
        for matcher in self._matchers:
            bits |= np.frombuffer(matcher.compute_bitmask(), np.int32, len(bits))
            if matcher.is_error():
                return matcher.get_error()
        spent = time.thread_time() - start
        self._seconds_left = min(self._seconds_left + _SECONDS_A_TOKEN - spent, _SECONDS_AHEAD)
        if self._seconds_left < 0:
            return f"it takes over {_SECONDS_A_TOKEN * 1000:g} ms for each token"
        return None if bits.any() else "it allows no token"


class _Vocabulary:
    """The tokens' bytes are the decoder's, so a grammar sees the very text that the client gets."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Set[int]) -> None:
        silent = tokenizer.special_ids | stop_ids
        spellings = (b"" if id in silent else tokenizer.spelling.of(id) for id in range(size))
        # llguidance takes a token that starts with the byte 0xFF for one that is not text.
        self.tokens = [spelling or b"\xff<%d>" % id for id, spelling in enumerate(spellings)]
        self.eos_token_id = min(stop_ids)
        self.bos_token_id = None
        self._backend = tokenizer.backend

    def __call__(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)


class Masks:
    """Compiles grammars for one model. Threads may share it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Set[int], max_compiling: int
    ) -> None:
        if not stop_ids:
            raise ValueError("a schema or a forced tool needs a model that has a stop token")
        version = importlib.metadata.version("llguidance")
        if [int(part) for part in version.split(".")[:2]] < [1, 9]:  # vLLM installs such a one.
            raise ValueError(
                f"a schema or a forced tool needs llguidance 1.9, and this is {version}"
            )
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, stop_ids))
        self._vocabulary = llguidance.LLTokenizer(vocabulary, eos_token=sorted(stop_ids))
        # An agent sends the same tools with each turn, and a batch has one schema.
        self._matcher = functools.lru_cache(maxsize=16)(self._compile_in_turn)
        self._places = threading.Semaphore(max_compiling)

    def compile(
        self, outline: Outline, tokens: Mapping[str, int], special: Set[str]
    ) -> tuple[list[llguidance.LLMatcher], Outline]:
        """The matchers for a `Mask`, and the outline that they enforce.

        If the schemas cannot be enforced, the tools that are not strict keep only the names and
        types of their parameters.
        """
        _check_size(outline)
        try:
            return self._matchers(outline, tokens, special), outline
        except ValueError:
            if all(tool.strict for tool in outline.tools.values()):
                raise
        loose = {
            name: dataclasses.replace(tool, parameters=schemas.loosened(tool.schema))
            for name, tool in outline.tools.items()
            if not tool.strict
        }
        outline = dataclasses.replace(outline, tools={**outline.tools, **loose})
        return self._matchers(outline, tokens, special), outline

    def _matchers(
        self, outline: Outline, tokens: Mapping[str, int], special: Set[str]
    ) -> list[llguidance.LLMatcher]:
        in_bytes = grammars_of(outline, {}, set())
        return list(map(self._matcher, grammars_of(outline, tokens, special), in_bytes))

    def _compile_in_turn(self, grammar: str, in_bytes: str) -> llguidance.LLMatcher:
        if not self._places.acquire(blocking=False):
            raise BusyError("too many schemas wait to be compiled: try again")
        try:
            return self._compile(grammar, in_bytes)
        finally:
            self._places.release()

    def _compile(self, grammar: str, in_bytes: str) -> llguidance.LLMatcher:
        """`in_bytes` is the same grammar without token ids, for the trial's vocabulary."""
        try:
            _trials.ask(in_bytes)
        except LimitError as error:
            raise _refusal(f"it is too deep or too large to compile ({error})") from None
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return matcher


def _check_size(outline: Outline) -> None:
    given = [outline.schema, *(tool.parameters for tool in outline.tools.values())]
    try:
        size = len(json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a schema is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schemas have {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")


def _refusal(reason: str) -> ValueError:
    words = _CITATION.sub("", reason).removesuffix("<non-verbose/>")[:_MAX_REASON].split()
    return ValueError(f"the schema cannot be enforced: {printable(' '.join(words))}")
