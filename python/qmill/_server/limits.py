"""What one request may ask for. docs/server.md states each of these."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 60
JSON_VALUES = 1 << 21
"""Parsing holds the GIL, and a body of tiny values takes far more memory than its own size."""

MESSAGES = 16384
TOOLS = 1024
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
TOP_LOGPROBS = 20
N = 128
CHOICES = 1024
"""A batch of prompts times `n`."""
CHOICE_TOKENS = 1 << 24
"""The prompts' tokens times `n`: the engine keeps a copy for each choice."""
ECHOED_VALUES = 1 << 20
"""Echoed tokens times `n` times one more than `logprobs`. Each takes hundreds of bytes."""
BIASES = 1024
LEAST_BIAS = -1e6
"""Minus infinity could leave no token to draw."""

COMPILING = 64
"""Requests that compile a new grammar, or wait for their turn to. Each holds a thread."""

UNREAD_SECONDS = 300
"""How long a client may leave its connection full before it is dropped."""
