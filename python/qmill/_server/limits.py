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

UNREAD_SECONDS = 300
"""How long a client may leave its connection full before it is dropped."""
