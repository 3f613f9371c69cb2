"""Writes small valid inputs for readers.cpp into the folder that is its argument."""

import json
import struct
import sys
from pathlib import Path


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def gguf():
    keys = [
        string("general.architecture") + struct.pack("<I", 8) + string("llama"),
        string("general.alignment") + struct.pack("<II", 4, 32),
        string("split.count") + struct.pack("<IH", 2, 1),
        string("floats") + struct.pack("<IIQ2f", 9, 6, 2, 1, 2),
        string("strings") + struct.pack("<IIQ", 9, 8, 2) + string("a") + string("b"),
    ]
    tensors = [
        string("q8_0") + struct.pack("<I2QIQ", 2, 32, 1, 8, 0),
        string("f32") + struct.pack("<IQIQ", 1, 2, 0, 64),
    ]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys + tensors)
    return header + bytes(-len(header) % 32) + bytes(range(72))


def folder(index):
    config = {"model_type": "llama", "size": 8, "rope": {"factor": 1.5}, "list": [1, None, True]}
    tensors = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]},
        "b": {"dtype": "I32", "shape": [1], "data_offsets": [8, 12]},
    }
    return f"{json.dumps(config)}\n{index}\n".encode() + string(json.dumps(tensors)) + bytes(12)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    (corpus / "gguf").write_bytes(gguf())
    (corpus / "single").write_bytes(folder(""))
    (corpus / "sharded").write_bytes(folder('{"weight_map": {"a": "shard", "b": "shard"}}'))
