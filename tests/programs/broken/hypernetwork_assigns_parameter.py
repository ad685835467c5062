"""A hypernetwork writes the kernel of a convolution for each style. The hypernetwork learns nothing."""
# symptom: silent
# kind: detached-leaf
import torch
from torch import nn


class StyledFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.hyper = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 2 * 2 * 3))
        self.mix = nn.Conv1d(2, 1, 1)
        self.kernel = None

    def forward(self, signal, style):
        generated = self.hyper(style).view(2, 2, 3)
        self.kernel = nn.Parameter(generated)  # FIX: self.kernel = generated
        return self.mix(nn.functional.conv1d(signal, self.kernel, padding=1).tanh())


torch.manual_seed(108)
model = StyledFilter()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
styles = torch.eye(3)
losses = []

for step in range(6):
    signal = torch.randn(6, 2, 16)
    wanted = signal[:, :1].roll(step % 3 - 1, dims=2)
    loss = nn.functional.l1_loss(model(signal, styles[step % 3]), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())

print(torch.stack(losses), model.kernel.detach().norm())

# --- proof
assert model.hyper[0].weight.grad is not None
