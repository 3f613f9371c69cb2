"""Checks the layers' include rule, and that inline PTX stays in its wrappers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer may include itself and those of earlier groups. "qmill" is the public headers.
GROUPS = [
    ["qmill"],
    ["base"],
    ["args"],
    ["formats"],
    ["plan"],
    ["cpu", "cuda"],
    ["runtime"],
    ["ops"],
    ["io"],
    ["models"],
    ["engine"],
    ["bindings"],
]
RANK = {layer: rank for rank, group in enumerate(GROUPS) for layer in group}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
INLINE_PTX = re.compile(r"\b(asm|__asm__|__CUDA_ARCH\w*)\b")
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def include_fault(layer: str, quote: str, header: str) -> str | None:
    """Why `layer` may not include `header`, if it may not."""
    target = header.split("/")[0]
    if layer != "cuda" and header.endswith(".cuh"):
        return f"{header} is device code, which only src/cuda includes"
    if quote == "<":
        if layer == "qmill" and ("." in header or "/" in header):
            return f"a public header includes only the standard library, not {header}"
        if layer != "cuda" and target.startswith("cuda"):
            return f"{header} is a CUDA header, which only src/cuda includes"
        return None
    if target not in RANK:
        return f"{header} does not start with the name of a layer"
    if target != layer and RANK[target] >= RANK[layer]:
        return f"{layer} may not include {header}"
    return None


def faults(root: Path) -> Iterator[str]:
    for path in sorted([*root.glob("include/**/*"), *root.glob("src/**/*")]):
        if path.suffix not in {".h", ".cpp", ".cuh", ".cu"}:
            continue
        name = path.relative_to(root)
        layer = name.parts[1]
        if layer not in RANK:
            yield f"{name}: is in no layer"
            continue
        code = COMMENT.sub(lambda m: "\n" * m[0].count("\n"), path.read_text(encoding="utf-8"))
        for number, line in enumerate(code.splitlines(), 1):
            if (include := INCLUDE.match(line)) and (
                fault := include_fault(layer, include[1], include[2])
            ):
                yield f"{name}:{number}: {fault}"
            if (ptx := INLINE_PTX.search(line)) and not name.is_relative_to("src/cuda/ptx"):
                yield f"{name}:{number}: {ptx[1]} belongs in src/cuda/ptx"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
