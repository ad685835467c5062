"""Counts open gates by rounding the sigmoid's output through .data. Backward then reads zeros
and ones where it saved probabilities, and nothing is raised."""
# source: https://github.com/pytorch/pytorch/issues/6990
# symptom: silent
# kind: hidden-write
import torch
from torch import nn


class GatedRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(5, 8)
        self.content = nn.Linear(5, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, rows):
        gates = torch.sigmoid(self.gate(rows))
        return self.head(gates * self.content(rows)).squeeze(1), gates


def open_counts(gates):
    return gates.data.round_().sum(0)  # FIX: return gates.detach().round().sum(0)


torch.manual_seed(108)
rows = torch.randn(16, 5)
prices = rows[:, 0] * rows[:, 1]
model = GatedRegressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
usage = torch.zeros(8)

for _ in range(4):
    optimizer.zero_grad()
    estimate, gates = model(rows)
    loss = nn.functional.mse_loss(estimate, prices)
    usage += open_counts(gates)
    loss.backward()
    optimizer.step()
print("times open:", usage.tolist())

# --- proof
assert model.gate.weight.grad.abs().max() > 0
