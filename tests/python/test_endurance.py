"""Long and interrupted use: nothing leaks, and the model stays usable."""

import contextlib
import ctypes
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qmill
from qmill._engine import Engine, LoadOptions, Request, Sampling
from support.checkpoints import edit_json, save_random_llama, save_tokenizer
from support.requests import GREEDY, tokens_of

SLACK_BYTES = 30_000  # For the interpreter's and the allocator's own caches.


class MallocStatistics(ctypes.Structure):
    _fields_ = (("values", ctypes.c_size_t * 10),)


def in_use(device):
    """What the process holds, of each resource."""
    gc.collect()
    gpu_bytes = -torch.cuda.mem_get_info()[0] if device == "cuda" else 0  # This may start Torch.
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocStatistics
    statistics = mallinfo2().values
    return {
        "bytes": statistics[4] + statistics[7] + 16 * sys.getallocatedblocks(),  # Mapped, in heaps.
        "gpu bytes": gpu_bytes,
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "mapped models": Path("/proc/self/maps").read_text().count("model.safetensors"),
    }


def assert_no_growth(before, after):
    assert after["bytes"] < before["bytes"] + SLACK_BYTES
    assert all(after[name] <= before[name] for name in before if name != "bytes"), (before, after)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A very small model that has no token to stop at."""
    folder = tmp_path_factory.mktemp("endless")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    save_random_llama(folder, eos_token_id=None, **sizes, **heads)
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    return folder


def test_loading_and_freeing_leaks_nothing(device, endless):
    def use(times):
        for _ in range(times):
            # Without text: `tokenizers` keeps a small cache for each vocabulary that it has used.
            engine = Engine(endless, LoadOptions(device, quant="Q8_0"))
            next(engine.stream(Request([0, 5])))  # It is abandoned with a step in flight.
            with pytest.raises(qmill.OutOfMemoryError):
                Engine(endless, LoadOptions(device, cache_tokens=2**31 - 1, sequences=1024))

    use(20)  # The allocators' and the driver's pools grow over the first of these.
    before = in_use(device)
    use(20)
    assert_no_growth(before, in_use(device))


def test_generating_100000_tokens_leaks_nothing(device, endless):
    engine = Engine(endless, LoadOptions(device, context=128, threads=1))
    updates = engine.stream(Request([0], sampling=Sampling(seed=0), keep=4))
    tokens = (token for update in updates for token in update.tokens)

    def take(count):
        assert sum(1 for _ in itertools.islice(tokens, count)) == count

    take(10_000)  # The prefix cache is full after these.
    before = in_use(device)
    take(100_000)
    assert_no_growth(before, in_use(device))


def test_ctrl_c_at_any_line_leaves_the_model_usable(device, endless):
    engine = Engine(endless, LoadOptions(device, context=8, sequences=1))
    expected = tokens_of(engine, [5, 6, 7], 6, keep=2)

    def interrupt(frame, event, argument):
        if "_engine" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(countdown) == 0:
            raise KeyboardInterrupt
        return interrupt

    tracer = sys.gettrace()
    for survived in itertools.count():
        countdown = itertools.count(survived, -1)
        try:
            sys.settrace(interrupt)
            with contextlib.closing(
                engine.stream(Request([5, 6, 7], None, GREEDY, keep=2))
            ) as updates:
                next(updates)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert tokens_of(engine, [5, 6, 7], 6, keep=2) == expected, survived
    assert survived > 30


def test_two_threads_generate_with_their_own_models(device, endless):
    def text(seed):
        return "".join(qmill.Model(endless, device).generate("Hello", 100, seed=seed))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(text, range(4))) == [text(seed) for seed in range(4)]
