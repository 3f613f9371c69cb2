"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Sequence

from qmill._chat import Chat
from qmill._engine import Logprobs
from qmill._server.errors import Json

_FLOOR = -9999.0
"""Stands for minus infinity, which JSON lacks."""


def by_token(chat: Chat, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[Json]:
    """The form of chat completions and responses."""

    def entry(token: int, logprob: float) -> Json:
        data = chat.token_bytes(token)
        return {"token": _spelled(data), "logprob": max(logprob, _FLOOR), "bytes": list(data)}

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
        for token, score in zip(tokens, scores, strict=True)
    ]


def by_column(
    chat: Chat, tokens: Sequence[int], scores: Sequence[Logprobs | None], offsets: Sequence[int]
) -> Json:
    """The form of completions. The first token of a prompt has no score."""

    def top(token: int, score: Logprobs) -> dict[str, float]:
        best: dict[str, float] = {}
        for other, logprob in [*score.top, (token, score.logprob)]:
            # Of two tokens that are spelled alike, the likelier comes first and stays.
            best.setdefault(_spelled(chat.token_bytes(other)), max(logprob, _FLOOR))
        return best

    pairs = list(zip(tokens, scores, strict=True))
    return {
        "tokens": [_spelled(chat.token_bytes(token)) for token in tokens],
        "token_logprobs": [None if s is None else max(s.logprob, _FLOOR) for s in scores],
        "top_logprobs": [None if s is None else top(token, s) for token, s in pairs],
        "text_offset": offsets,
    }


def _spelled(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
