"""Quantizes the linear layers of a PyTorch model, and prints how much its output changes."""

import torch
from torch import nn

from qmill.torch import Linear

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(device)
x = torch.randn(8, 512, device=device)

with torch.no_grad():
    before = model(x)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Linear.from_linear(module, "Q8_0"))
    print(f"relative change: {(model(x) - before).norm() / before.norm():.4f}")
