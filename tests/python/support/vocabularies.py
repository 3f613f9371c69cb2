"""Small vocabularies with chosen tokens, in either container."""

import json

import gguf
import tokenizers

from support.gguf_files import finish

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def save_gguf_vocabulary(path, types, architecture="llama", template=None, rows=None, **keys):
    """`types` maps each token to its type, and `keys` are those of `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"model": "llama", "scores": [0.0] * len(types)} | keys
    for key, value in (keys | {"tokens": list(types), "token_type": [*types.values()]}).items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    if template:
        writer.add_chat_template(template)
    if rows is not None:
        writer.add_tensor("token_embd.weight", rows)
    finish(writer)
    return path


def save_byte_vocabulary(folder, special=(), plain=(), **config):
    """A folder with a token for each byte, and then the added tokens `special` and `plain`."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({b: i for i, b in enumerate(BYTES)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(plain))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def names(tokenizer, ids):
    return [tokenizer.backend.id_to_token(token) for token in ids]


def chat_ids(tokenizer, messages, tools=None, variables=None):
    return tokenizer.encode_prompt(messages, False, tools, variables).ids


def streamed(tokenizer, ids, mid_text=False):
    """The pieces of text that a decoder gives when it gets `ids` one at a time."""
    decoder = tokenizer.decoder(mid_text)
    return list(filter(None, [*map(decoder.step, ids), decoder.finish()]))
