"""A recurrent cell evolves a graph convolution's weight from snapshot to snapshot. The result
is wrapped as a new parameter, which takes the gradient meant for the cell."""
# source: https://github.com/benedekrozemberczki/pytorch_geometric_temporal/issues/80
# symptom: silent
# kind: detached-leaf
import torch
from torch import nn


class EvolvingConv(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.evolve = nn.GRUCell(width, width)
        self.readout = nn.Linear(width, 1)
        self.register_buffer("first_kernel", torch.randn(width, width) / width**0.5)

    def forward(self, adjacency, snapshots):
        kernel, forecasts = self.first_kernel, []
        for nodes in snapshots:
            kernel = nn.Parameter(self.evolve(kernel, kernel))  # FIX: kernel = self.evolve(kernel, kernel)
            forecasts.append(self.readout(torch.tanh(adjacency @ nodes @ kernel)))
        return torch.stack(forecasts).squeeze(-1)


torch.manual_seed(103)
ring = torch.eye(7)
adjacency = (ring + ring.roll(1, 0) + ring.roll(-1, 0)) / 3
snapshots, traffic = torch.randn(3, 7, 4), torch.rand(3, 7)
model = EvolvingConv(4)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for epoch in range(4):
    optimizer.zero_grad()
    cost = (model(adjacency, snapshots) - traffic).square().mean()
    cost.backward()
    optimizer.step()
    print(f"epoch {epoch}: {cost.item():.4f}")

# --- proof
assert model.evolve.weight_hh.grad is not None
