"""What the notations other than JSON need to know about a tool's schema.

A client may send anything as a schema. What is not understood here counts as any value, and is
left for llguidance to enforce or refuse.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
}
_DEFINITIONS = ("$defs", "definitions")
# These say nothing about which values are valid.
_ANNOTATIONS = frozenset(("title", "description", "default", "examples", "$schema", *_DEFINITIONS))
_MAX_BRANCHES = 256
_MAX_PROPERTIES = 256  # A grammar that is written property by property gets deep and slow.


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def keywords(schema: object) -> set[str]:
    """The keywords that constrain a value."""
    return set(schema) - _ANNOTATIONS if isinstance(schema, Mapping) else set()


def child(schema: object, key: str) -> Schema:
    value = schema.get(key) if isinstance(schema, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: object = root
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, Mapping) else None
    return node


def resolved(schema: object, root: Schema) -> object:
    """What a schema that is only a reference refers to. Any other schema is itself."""
    if isinstance(schema, Mapping) and keywords(schema) == {"$ref"}:
        return _target(schema["$ref"], root) or schema
    return schema


def types_of(schema: object, root: Schema) -> frozenset[str]:
    """The types that a value may have."""
    types: set[str] = set()
    branches = [schema]
    for _ in range(_MAX_BRANCHES):  # References may form a cycle.
        if not branches:
            return frozenset(types & TYPES) or TYPES
        match branches.pop():
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"const": value}:
                types.add(type_of(value))
            case {"enum": list(values)}:
                types.update(map(type_of, values))
            case {"$ref": reference}:
                branches.append(_target(reference, root))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                branches += parts[:_MAX_BRANCHES]
            case _:
                break
    return TYPES


@dataclass(frozen=True)
class Text:
    """A string that needs no JSON to describe it: any at all, or one of a few."""

    choices: tuple[str, ...] | None = None
    nullable: bool = False


def as_text(schema: object, root: Schema) -> Text | None:
    schema, nullable = resolved(schema, root), False
    match schema:
        case {"anyOf": [other, {"type": "null"}]} if keywords(schema) == {"anyOf"}:
            schema, nullable = resolved(other, root), True
    types = types_of(schema, root)
    if keywords(schema) - {"type", "enum"} or types - {"null"} != {"string"}:
        return None
    match schema:
        case {"enum": list(values)}:
            words = tuple(value for value in values if isinstance(value, str))
            if words and all(word.isprintable() and "<" not in word for word in words):
                return Text(words, nullable or ("null" in types and None in values))
        case _ if keywords(schema) == {"type"}:
            return Text(None, nullable or "null" in types)
    return None


def as_record(schema: object) -> list[tuple[str, object, bool]] | None:
    """The name, the schema and the need for each property, if the schema says no more than that."""
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        return None
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        keywords(schema) - {"type", "properties", "required", "additionalProperties"}
        or not isinstance(properties, Mapping)
        or len(properties) > _MAX_PROPERTIES
        or not isinstance(required, list)
        or not all(isinstance(name, str) and name in properties for name in required)
        or (schema.get("additionalProperties") and not properties)
    ):
        return None
    needed = set(required)
    return [(name, part, name in needed) for name, part in properties.items()]


def _references(schema: object) -> Iterator[str]:
    nodes = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, Mapping):
            if isinstance(reference := node.get("$ref"), str):
                yield reference
            nodes += node.values()
        elif isinstance(node, list | tuple):
            nodes += node


def is_separable(root: Schema) -> bool:
    """Whether every reference is to one of the root's definitions, as `standalone` needs."""
    for reference in _references(root):
        match reference.split("/"):
            case ["#", section, name] if section in _DEFINITIONS and name in child(root, section):
                continue
        return False
    return True


def standalone(part: object, root: Schema) -> Schema:
    """A part of a schema, with the definitions that it needs."""
    definitions: dict[str, dict[str, Any]] = {}
    references = list(_references(part))
    while references:
        _, section, name = references.pop().split("/")
        if name not in definitions.setdefault(section, {}):
            definitions[section][name] = root[section][name]
            references += _references(root[section][name])
    return {"allOf": [part], **definitions}


def loosened(schema: Schema) -> Schema:
    """Only the names and types of a tool's parameters, and which of them it requires."""
    properties = {
        name: {"type": sorted(types_of(part, schema))}
        for name, part in child(schema, "properties").items()
    }
    if not properties:
        return {"type": "object"}
    required = schema.get("required")
    needed = set(map(str, required)) if isinstance(required, list) else set()
    return {"type": "object", "properties": properties, "required": sorted(needed & {*properties})}
