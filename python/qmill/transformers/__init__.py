"""qmill in transformers. Importing this makes `attn_implementation="qmill"` available."""

from qmill.transformers import _attention
from qmill.transformers._delta_rule import use_gated_delta_rule
from qmill.transformers._gguf import from_gguf
from qmill.transformers._recurrence import use_rg_lru

__all__ = ["from_gguf", "use_gated_delta_rule", "use_rg_lru"]

_attention.register()
