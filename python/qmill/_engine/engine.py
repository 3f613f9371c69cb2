"""A loaded model, and the clients through which requests reach it. Any thread may use either."""

import json
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from qmill._engine.options import ACTIVATION_TYPES, SPEC_TYPES, LoadOptions
from qmill._engine.placement import describe_placement
from qmill._engine.request import Request, Update, token_array
from qmill._native import ffi, library, resolve_devices
from qmill._records import records

_WAIT_SECONDS = 0.1
"""Python sees Ctrl-C only between calls to the library."""
_TOKENS_AHEAD = 32
"""How far a request runs ahead of the caller who iterates over it."""

_FORK_WAIT_SECONDS = 5

_on_cpu: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _before_fork() -> None:
    """Lets cancelled requests end, and abandoned ones pause, so that the child can use a model."""
    for engine in list(_on_cpu):
        library().engine_wait_until_idle(engine._handle, _FORK_WAIT_SECONDS)


os.register_at_fork(before=_before_fork)


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    cache_use: float
    failed: bool
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    steps: int
    drafted_rows: int
    drafted_tokens: int
    accepted_tokens: int
    scheduling_seconds: float


class Engine:
    def __init__(
        self,
        path: Path,
        options: LoadOptions,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        fields = vars(options) | {"lora": os.path.expanduser(os.fsencode(options.lora or ""))}  # noqa: PTH111
        fields["draft_model"] = os.fsencode(options.draft_model or "")
        fields["spec_type"] = SPEC_TYPES.index(options.spec_type)
        first, others = resolve_devices(fields.pop("device"))
        fields["other_devices"] = others and [ffi().device(other) for other in others]
        fields["tensor_split"] = [float(share) for share in options.tensor_split or ()]
        asked = options.activations
        fields["activations"] = None if asked == "auto" else ACTIVATION_TYPES.index(asked)
        record = records.ModelOptions(**fields | {"sequences": options.sequences or 0})
        self._handle = library().engine_load(
            os.fsencode(path), ffi().device(first), record, progress
        )
        # Unlike the handle's destructor, this call releases the GIL, which a mask may be awaiting.
        self.close = weakref.finalize(self, library().engine_close, self._handle)
        if first == "cpu":
            _on_cpu.add(self)

        info = json.loads(library().engine_info(self._handle))
        self.device: str = info["stages"][0]["device"]
        self.vocab_size: int = info["vocab_size"]
        self.context: int = info["context"]
        self.sequences: int = info["sequences"]
        self.cache_tokens: int = info["cache_tokens"]
        self.stop_ids: frozenset[int] = frozenset(info["stop_ids"])
        self.parameters: int = info["parameters"]
        self.weight_bytes: int = info["weight_bytes"]
        self.cache_bytes: int = info["cache_bytes"]
        self.activations = ACTIVATION_TYPES[info["activations"]]
        self.host_bytes: int = info["host_bytes"]
        self.placement = describe_placement(info)
        """Where the weights lie, in words, unless they are all on one device."""
        chose_gpus = others is None and options.tensor_split is None
        chose_host = options.gpu_layers is None and options.cpu_expert_layers is None
        if (chose_host and self.host_bytes) or (
            chose_gpus and [stage["device"] for stage in info["stages"]] != [first]
        ):
            placement = self.placement or f"it lies on {self.device}"
            warnings.warn(f"the model does not fit {first}: {placement}", stacklevel=3)
        self.spec_type: str = SPEC_TYPES[info["drafter"]]
        self.max_drafts: int = info["max_drafts"]
        if options.synthetic_length is not None:
            warnings.warn(
                "drafts are accepted at random, so THE OUTPUT IS NOT THE MODEL'S: a synthetic"
                " acceptance length is only for benchmarks",
                stacklevel=3,
            )
        for warning in info["warnings"]:
            warnings.warn(warning, stacklevel=3)
        if self.context > (trained := info["trained_context"]):
            warnings.warn(
                f"the context of {self.context} exceeds the {trained} tokens that the model was"
                " trained on, and its answers degrade past those",
                stacklevel=3,
            )

    def stats(self) -> Stats:
        return Stats(**json.loads(library().engine_stats(self._handle)))

    def client(self, max_unread: int = 0) -> "Client":
        return Client(self, library().engine_connect(self._handle, max_unread))

    def stream(self, request: Request) -> Generator[Update, None, None]:
        """Submits a request now. Closing or dropping the iterator cancels it."""
        client = self.client(_TOKENS_AHEAD)
        return client.updates(client.submit([request]))

    def logits(self, ids: npt.ArrayLike) -> npt.NDArray[np.float32]:
        """The logits after each token, from an empty state."""
        tokens = token_array(ids, self.vocab_size)
        if not tokens.size:
            return np.empty((0, self.vocab_size), np.float32)
        with self.client(max_unread=1) as client:  # No chunk's logits wait behind another's.
            client.submit([Request(tokens, max_tokens=0, prompt_output="logits", use_cache=False)])
            out = np.empty((len(tokens), self.vocab_size), np.float32)
            rest = out.reshape(-1)
            while rest.size:
                for update in client.receive(_WAIT_SECONDS, rest):
                    update.raise_if_failed()
                    rest = rest[update.logit_count :]
        return out


class Client:
    """Submits requests and receives their updates. Closing or dropping it cancels them."""

    def __init__(self, engine: Engine, handle: object) -> None:
        self._engine = engine
        self._handle = handle

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        library().client_cancel_all(self._handle)

    def submit(self, requests: Iterable[Request]) -> list[int]:
        """Raises ValueError for a request that cannot run, and then has submitted none."""
        batch = [request.to_record(self._engine.vocab_size) for request in requests]
        return list(json.loads(library().client_submit(self._handle, batch)))

    def cancel(self, request: int) -> None:
        library().client_cancel(self._handle, request)

    def receive(
        self, timeout: float, logits: npt.NDArray[np.float32] | None = None
    ) -> list[Update]:
        """Waits for news. A prompt's logits are written to `logits`."""
        text = library().client_receive(self._handle, timeout, logits)
        return [Update.from_json(fields) for fields in json.loads(text)]

    def updates(self, requests: Iterable[int]) -> Generator[Update, None, None]:
        """Yields updates until all of `requests` have ended, and then closes the client."""
        unfinished = set(requests)
        with self:
            while unfinished:
                for update in self.receive(_WAIT_SECONDS):
                    if update.finish:
                        unfinished.discard(update.request)
                    yield update
