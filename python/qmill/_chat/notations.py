"""Reads a call's arguments in each family's notation, and passes them on as JSON text."""

import json
import re
from collections.abc import Set
from typing import NoReturn

from qmill._chat import schemas
from qmill._chat.formats import GEMMA_QUOTE, XML_FUNCTION_END, XML_PARAMETER, XML_PARAMETER_END
from qmill._chat.scanner import SYMBOLS, WHITE_SPACE, MalformedError, Reading, Scanner, Sink

# Outside a string, `<` and a special token can only be what follows the arguments.
_JSON_PLAIN = re.compile(rf'[^"{{}}\[\]<{SYMBOLS}]*')
_JSON_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(rf"[^,{{}}\[\]<{SYMBOLS}]*")
_GEMMA_KEY = re.compile(rf"[^:,{{}}\[\]<{SYMBOLS}]*")
_GEMMA_GAP = re.compile(f"[,{WHITE_SPACE}]*")
_XML_KEY = re.compile(r"[^<>\n]*")
# Templates print values with Python's `str`, and models learn that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(quoted(text)[1:-1])


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _typed(text: str, types: Set[str] = schemas.TYPES) -> str:
    """The JSON for a value that was written without quotes. It is a string if nothing else fits."""
    word = text.strip(WHITE_SPACE)
    word = _PYTHON_WORDS.get(word, word)
    try:
        kind = schemas.type_of(json.loads(word, parse_constant=_refuse_constant))
    except (ValueError, RecursionError):
        return quoted(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return word if "string" not in types or (fits and kind != "string") else quoted(text)


def _read_json_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Escapes the line breaks and tabs that models leave raw."""
    sink((yield from scanner.take()))
    while True:
        yield from scanner.stream(_JSON_STRING, sink)
        character = yield from scanner.take()
        if character == "\\":
            sink(character + (yield from scanner.take()))
        elif character == '"':
            sink(character)
            return
        else:
            _escaping(sink)(character)


def read_json(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Finds the end of one value by its brackets and quotes, without checking it further."""
    depth = 0
    while True:
        character = yield from scanner.peek()
        if character == '"':
            yield from _read_json_string(scanner, sink)
        elif character in "{[" or (depth and character in "]}"):
            depth += 1 if character in "{[" else -1
            sink((yield from scanner.take()))
        elif depth:
            raise MalformedError
        else:
            sink((yield from scanner.span(_WORD)).strip())
        if not depth:
            return
        yield from scanner.stream(_JSON_PLAIN, sink)


def read_gemma(scanner: Scanner, sink: Sink) -> Reading[None]:
    """`{city:<|"|>Paris<|"|>,days:[1,2]}`, in which JSON may stand for any part."""
    closers: list[str] = []
    while True:
        yield from scanner.space()
        if bracket := (yield from scanner.accept("{", "[")):
            closers.append("}" if bracket == "{" else "]")
            sink(bracket)
        elif not (yield from _read_gemma_string(scanner, sink)):
            word = (yield from scanner.span(_WORD)).strip()
            yield from scanner.peek()  # A number that was cut is not that number.
            if not word:
                raise MalformedError
            sink(_typed(word))
        first = bracket is not None
        while closers:
            yield from scanner.span(_GEMMA_GAP)
            if not (yield from scanner.accept(closers[-1])):
                break
            sink(closers.pop())
            first = False
        if not closers:
            return
        sink("" if first else ", ")
        if closers[-1] == "}":
            if not (yield from _read_gemma_string(scanner, sink)):
                sink(quoted((yield from scanner.span(_GEMMA_KEY)).strip()))
            yield from scanner.space()
            yield from scanner.expect(":")
            sink(": ")


def _read_gemma_string(scanner: Scanner, sink: Sink) -> Reading[bool]:
    if (yield from scanner.accept(GEMMA_QUOTE)):
        sink('"')
        yield from scanner.until([GEMMA_QUOTE], _escaping(sink))
        sink('"')
    elif (yield from scanner.peek()) == '"':
        yield from _read_json_string(scanner, sink)
    else:
        return False
    return True


def read_xml(scanner: Scanner, sink: Sink, schema: schemas.Schema, exact: bool) -> Reading[None]:
    """`<parameter=city>Paris</parameter></function>`. Only the schema tells 7 from "7".

    With `exact`, a grammar wrote it: a value that is not plain text is JSON, and so are all of the
    arguments if the schema is more than a list of parameters.
    """
    yield from scanner.space()
    if (yield from scanner.peek()) == "{":
        yield from read_json(scanner, sink)
        yield from scanner.space()
        yield from scanner.expect(XML_FUNCTION_END)
        return
    tag = yield from scanner.accept(XML_PARAMETER, XML_FUNCTION_END)
    if tag is None:
        raise EOFError if scanner.ended else MalformedError
    sink("{")
    properties = schemas.child(schemas.resolved(schema, schema), "properties")
    separator = ""
    while tag == XML_PARAMETER:
        key = yield from scanner.span(_XML_KEY)
        yield from scanner.expect(">")
        yield from scanner.accept("\n")
        sink(f"{separator}{quoted(key)}: ")
        separator = ", "
        types = schemas.types_of(properties.get(key), schema)
        text = schemas.as_text(properties.get(key), schema)
        is_json = exact and text is None
        if types == {"string"} and not is_json:
            sink('"')
            tag = yield from _read_xml_value(scanner, _escaping(sink), exact)
            sink('"')
        else:
            pieces: list[str] = []
            tag = yield from _read_xml_value(scanner, pieces.append, exact)
            value = "".join(pieces)
            is_choice = text is not None and value in (text.choices or ())
            sink(value if is_json else quoted(value) if is_choice else _typed(value, types))
    sink("}")


def _read_xml_value(scanner: Scanner, sink: Sink, exact: bool) -> Reading[str]:
    """Reads a value and the tag after it, which it returns.

    Values are not escaped, so an end tag counts only before another tag. Models also leave the end
    tag out, and so the next tag ends the value if it starts a line.
    """
    following = (XML_PARAMETER, XML_FUNCTION_END)
    ends = [f"\n{XML_PARAMETER_END}"]
    if not exact:
        ends += [XML_PARAMETER_END, *(f"\n{tag}" for tag in following)]
    end = yield from scanner.until(ends, sink)
    while end[1:] not in following:
        space = yield from scanner.space()
        if tag := (yield from scanner.accept(*following)):
            return tag
        if scanner.ended:
            raise EOFError
        if (yield from scanner.accept(XML_PARAMETER_END)):
            before = space.removesuffix("\n")
            sink(end + before)
            end = space[len(before) :] + XML_PARAMETER_END
        else:
            sink(end + space)
            end = yield from scanner.until(ends, sink)
    return end[1:]
