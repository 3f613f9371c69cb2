"""What sets a recurrent model apart: memory of a fixed size, and a state that cannot be rewound."""

import numpy as np
import pytest

from qmill._engine import Engine, LoadOptions, Sampling
from support.blocks import row_error
from support.checkpoints import VOCAB, reference_logits
from support.families import TOLERANCE, family_model

IDS = np.random.default_rng(0).integers(VOCAB, size=(2, 700)).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = family_model("recurrent_gemma", max_position_embeddings=1 << 20)
    model.save_pretrained(folder := tmp_path_factory.mktemp("recurrent"))
    return folder, np.stack([reference_logits(model, ids) for ids in IDS])


def test_memory_does_not_grow_with_the_context(device, saved):
    short, long = (Engine(saved[0], LoadOptions(device, context=n)) for n in (4096, 1 << 20))
    assert short.cache_bytes == long.cache_bytes


@pytest.mark.parametrize("chunk", [1, 40, 105])
def test_sequences_much_longer_than_their_pages_match(device, saved, chunk):
    folder, expected = saved
    engine = Engine(folder, LoadOptions(device, chunk=chunk, sequences=2))
    for _ in range(2):  # The second time, pages and states hold what the first left.
        logits = engine.last_logits([ids[:600] for ids in IDS])
        assert row_error(logits, expected[:, 599]) < TOLERANCE
        for t in range(600, 700):
            logits = engine.last_logits([ids[t : t + 1] for ids in IDS])
            assert row_error(logits, expected[:, t]) < TOLERANCE, t
        for sequence in range(2):
            engine.truncate(sequence, 0)
    assert row_error(engine.logits(IDS[0]), expected[0]) < TOLERANCE


def test_a_prefix_is_reused_only_whole(device, saved):
    engine = Engine(saved[0], LoadOptions(device, chunk=1))  # Every split then rounds alike.
    sampling = Sampling(temperature=2, seed=1)
    answer = list(engine.generate(IDS[0][:20], 5, sampling))
    for prompt in (IDS[0][:20] + answer + IDS[1][:5], IDS[0][:10]):
        reused = list(engine.generate(prompt, 5, sampling, reuse=True))
        assert reused == list(engine.generate(prompt, 5, sampling))
    with pytest.raises(ValueError, match="can only start again from 0"):
        engine.truncate(0, 3)
