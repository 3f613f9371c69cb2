"""The parallel layers that the last release saved. test_torch_drop_in.py opens the others."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from qmill.torch import ColumnParallelLinear, RowParallelLinear
from support.blocks import decode, row_error

DATA = Path(__file__).with_name("data")


def test_saved_parallel_layers_open_whole(tmp_path, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)

    state = torch.load(DATA / "parallel-state_dict-0.1.0.pt")
    loaded = nn.Sequential(
        ColumnParallelLinear(np.zeros((32, 68), np.uint8), "Q8_0", torch.zeros(32)),
        RowParallelLinear(np.zeros((8, 18), np.uint8), "Q4_0", torch.zeros(8)),
    )
    loaded.load_state_dict(state)
    unpickled = torch.load(DATA / "parallel-0.1.0.pickle", weights_only=False)
    assert unpickled[0].gather_output

    expected = x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    for layer, format in enumerate(["Q8_0", "Q4_0"]):
        weight = torch.from_numpy(decode(state[f"{layer}.shard.weight"].numpy(), format))
        expected = expected @ weight.T + state[f"{layer}.shard.bias"]
    for model in (loaded, unpickled):
        torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
        # Each layer rounds its activations to 8 bits, which errs by under 4 / 127 / 12^0.5.
        assert row_error(model(x), expected) < 2 * 4 / 127 / 12**0.5
