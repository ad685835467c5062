"""Fits a piecewise lensing profile. The inner formula is also evaluated at outer radii, where it
is NaN; torch.where hides that in the loss and not in the gradient."""
# source: https://github.com/Ciela-Institute/caustics/pull/83
# symptom: silent
# kind: non-finite-gradient
import torch
from torch import nn


class Halo(nn.Module):
    def __init__(self, log_radius, strength):
        super().__init__()
        self.log_radius = nn.Parameter(torch.tensor(log_radius))
        self.strength = nn.Parameter(torch.tensor(strength))

    def forward(self, radii):
        x = radii / self.log_radius.exp()
        inside = x < 1
        inner = torch.acosh(1 / x)  # FIX: inner = torch.acosh(1 / torch.where(inside, x, 0.5))
        outer = torch.acos(1 / torch.where(inside, 2.0, x))
        shape = torch.where(inside, -inner.square(), outer.square())  # ALSO
        return self.strength * (torch.log(x / 2).square() + shape)


torch.manual_seed(120)
radii = torch.tensor([0.2, 0.4, 0.6, 1.6, 2.2, 3.0])
with torch.no_grad():
    observed = Halo(0.1, 1.3)(radii) + 0.01 * torch.randn(6)

halo = Halo(0.0, 1.0)
optimizer = torch.optim.Adam(halo.parameters(), lr=0.02)
for step in range(3):
    optimizer.zero_grad()
    misfit = (halo(radii) - observed).square().sum()
    misfit.backward()
    optimizer.step()
    print(step, misfit.item())

# --- proof
assert halo.log_radius.isfinite()
