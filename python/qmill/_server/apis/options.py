"""The fields that every API takes, since people send llama-server's and vLLM's through any."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictFloat, StringConstraints

from qmill._engine import Sampling
from qmill._server import limits
from qmill._server.apis.base import Generation, Many, or_string
from qmill._server.errors import Json, unsupported
from qmill._server.served import Served

_Stops = Annotated[
    Many[Annotated[str, StringConstraints(max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
]
Stops = Annotated[_Stops, or_string(lambda text: [text], _Stops)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_Biases = Annotated[dict[int, StrictFloat], Field(fail_fast=True, max_length=limits.BIASES)]

_RANDOM_SEED = -1

CHAT_ONLY: Mapping[str, Sequence[Any]] = {
    "json_schema": (),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "n": (1,),
    "reasoning_effort": (),
    "response_format": (),
    "stop": ([],),
}
"""Fields of chat completions that the responses and messages APIs lack, or name otherwise."""


class Options(Generation):
    # fmt: off
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {
        # llama-server's
        "adaptive_target": (-1,), "dry_multiplier": (0,), "dynatemp_range": (0,), "grammar": ("",),
        "lora": ([],), "mirostat": (0,), "n_indent": (0,), "n_probs": (0,), "samplers": (),
        "t_max_predict_ms": (0, -1), "tfs_z": (1,), "thinking_budget_tokens": (-1,),
        "top_n_sigma": (0, -1), "typical_p": (1,), "xtc_probability": (0,),
        "reasoning_format": ("auto", "deepseek"),
        # vLLM's
        "allowed_token_ids": (), "bad_words": ([],), "chat_template": (),
        "continue_final_message": (False,), "documents": ([],), "guided_choice": (),
        "guided_grammar": (), "guided_json": (), "guided_regex": (), "length_penalty": (1,),
        "include_stop_str_in_output": (False,), "logits_processors": ([],), "min_tokens": (0,),
        "prompt_embeds": (), "prompt_logprobs": (), "skip_special_tokens": (True,),
        "stop_token_ids": ([],), "structured_outputs": (), "thinking_token_budget": (),
        "truncate_prompt_tokens": (), "use_beam_search": (False,),
        # OpenAI's and OpenRouter's
        "moderation": (), "top_a": (0,),
    }
    IGNORED: ClassVar[frozenset[str]] = frozenset({
        "cache_control", "cache_prompt", "client_metadata", "metadata", "prompt_cache_key",
        "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
        "store", "stream_options", "user",
    })
    # fmt: on

    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    penalty_window: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("penalty_window", "repeat_last_n")
    )
    logit_bias: _Biases | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    def sampling(self, served: Served) -> Sampling:
        names = self.model_fields_set & vars(served.sampling).keys()
        values = {name: getattr(self, name) for name in names}
        if self.seed is not None:
            values["seed"] = None if self.seed == _RANDOM_SEED else self.seed % 2**63
        biases = values.get("logit_bias", served.sampling.logit_bias)
        served.check_ids(biases, "logit_bias")
        values["logit_bias"] = {id: max(bias, limits.LEAST_BIAS) for id, bias in biases.items()}
        return served.sampling.overridden(values)

    def template_args(self, effort: str | None) -> Json:
        """`effort` is how hard to reason: "none", "low" and so on, or None for the default."""
        if "chat_template" in self.chat_template_kwargs:
            raise unsupported("chat_template")
        implied: Json = {} if effort is None else {"enable_thinking": effort != "none"}
        if effort is not None:
            # Templates that read an effort know these three.
            nearest = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
            implied["reasoning_effort"] = nearest.get(effort, effort)
        return implied | self.chat_template_kwargs
