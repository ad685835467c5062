"""A stack of radial-basis layers normalises each layer's input. Over a bottleneck of one unit
that gives a constant, so the layer before it gets only zeros."""
# source: https://github.com/ZiyaoLi/fast-kan/issues/7
# symptom: silent
# kind: zero-gradient
import torch
from torch import nn


def standardise(values):
    centred = values - values.mean(-1, keepdim=True)  # ALSO
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)  # ALSO


class RadialLayer(nn.Module):
    def __init__(self, inputs, outputs, knots=5):
        super().__init__()
        self.register_buffer("knots", torch.linspace(-2, 2, knots))
        self.combine = nn.Linear(inputs * knots, outputs)

    def forward(self, values):
        values = standardise(values)  # FIX: values = standardise(values) if values.shape[-1] > 1 else values
        bumps = torch.exp(-(values.unsqueeze(-1) - self.knots).square())
        return self.combine(bumps.flatten(-2))


torch.manual_seed(119)
points = torch.randn(32, 3)
heights = torch.sin(points[:, :1] - points[:, 1:2])
network = nn.Sequential(RadialLayer(3, 1), RadialLayer(1, 1))
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)

for _ in range(5):
    optimizer.zero_grad()
    nn.functional.mse_loss(network(points), heights).backward()
    optimizer.step()

# --- proof
assert network[0].combine.weight.grad.abs().max() > 0
