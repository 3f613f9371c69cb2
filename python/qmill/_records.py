"""The structs that the library's functions take, as named tuples.

`records.MatmulCall(x=..., w=...)` has the fields that `list_fields` gives that struct in
src/bindings. A field that is left out, or None, keeps the struct's default.
"""

import collections
from typing import Any

from qmill._native import library


class _Records:
    def __getattr__(self, name: str) -> Any:
        fields = [str(field) for field in getattr(library(), f"fields_of_{name}")()]
        record = collections.namedtuple(name, fields, defaults=[None] * len(fields))  # type: ignore[misc]
        setattr(self, name, record)
        return record


records = _Records()
