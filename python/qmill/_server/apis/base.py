"""What the APIs share: how a body is read, and what writes an answer."""

import abc
import codecs
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from qmill._chat import Event, Query, Reply
from qmill._server import limits
from qmill._server.errors import ApiError, Json, unsupported
from qmill._server.log import log_left_out
from qmill._server.served import Served

Item = TypeVar("Item")
AnyBody = TypeVar("AnyBody", bound="Body")

Many = Annotated[list[Item], Field(fail_fast=True)]
Conversation = Annotated[Many[Item], Field(min_length=1, max_length=limits.MESSAGES)]
Tools = Annotated[Many[Item], Field(max_length=limits.TOOLS)]


def or_string(expand: Callable[[str], Any], full: Any) -> BeforeValidator:
    """Lets a string stand for a value of the type `full`. A union would blur the error messages."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | full,
    )


class Part(BaseModel):
    """An object in a body. A field that is null is as one that is absent."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)

    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Fields that would change the answer, each with those of its values that would not."""

    @model_validator(mode="before")
    @classmethod
    def _set_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.UNSUPPORTED.items():
            if name in data and data[name] not in neutral:
                raise unsupported(name)
        return data


class Text(Part):
    type: Literal["text"]
    text: str


_TextParts = Many[Annotated[Text, Field(discriminator="type")]]
Texts = Annotated[_TextParts, or_string(lambda text: [{"type": "text", "text": text}], _TextParts)]


def joined(texts: Iterable[str]) -> str:
    """The text of a message's parts."""
    return "\n".join(filter(None, texts))


class Body(Part):
    model_config = ConfigDict(extra="allow")

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that are known to leave the answer as it is. Unknown ones get a line in the log."""

    model: str = ""
    """Any name gets the one model."""

    @classmethod
    def parse(cls: type[AnyBody], data: bytes) -> AnyBody:
        if sum(map(data.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
            raise ApiError(413, f"the body has over {limits.JSON_VALUES} commas and brackets")
        try:
            value = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
        try:
            body = cls.model_validate(value)
        except ValidationError as error:
            raise _refusal(error) from None
        known = {*cls.IGNORED, *cls.UNSUPPORTED}
        for name in [name for name in body.model_extra or () if name not in known][:8]:
            log_left_out("the unknown field", name)
        return body


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))
    reason = first["msg"].removeprefix("Value error, ")
    if first["type"] == "union_tag_invalid":
        tags = first["ctx"]
        reason = f"{tags['tag'][:64]!r} is not supported, only {tags['expected_tags']}"
    return ApiError(400, f"{place or 'the body'}: {reason}", place or None)


class Inquiry(Body, abc.ABC):
    """A request that the tokenizer can answer."""

    @abc.abstractmethod
    def answer(self, served: Served) -> Json: ...


class Generation(Body, abc.ABC):
    """A request that runs the model."""

    stream: bool = False

    @abc.abstractmethod
    def queries(self, served: Served) -> list[Query]: ...

    @abc.abstractmethod
    def writer(self, served: Served, replies: Sequence[Reply]) -> "Writer": ...


Frame = Json | str
"""A server-sent event. One with a "type" is named after it."""


class Writer(abc.ABC):
    """Words an answer, as `begin`, each `add`, and `end` or `fail`; or else as `whole`.

    A frame may share objects with later ones, so encode each before taking the next.
    """

    def __init__(self, served: Served, replies: Sequence[Reply], id_prefix: str) -> None:
        self.served = served
        self.replies = replies
        self.id = new_id(id_prefix)
        self.created = int(time.time())

    def begin(self) -> Iterable[Frame]:
        return ()

    def owes_echo(self, choice: int) -> bool:
        """Whether `add` has yet to write the choice's whole prompt."""
        return False

    @abc.abstractmethod
    def add(self, choice: int, events: Sequence[Event]) -> Iterable[Frame]:
        """`events` are all that the choice's reply has had since the last call."""

    @abc.abstractmethod
    def end(self) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def fail(self, error: ApiError) -> Iterable[Frame]: ...

    @abc.abstractmethod
    def whole(self, events: Mapping[int, Sequence[Event]]) -> Json:
        """The answer to a request that is not streamed, from every choice's events."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
