"""A heteroscedastic regressor clamps its log-variance, with the bounds the wrong way round.
The variance head only ever gets zeros."""
# symptom: silent
# kind: zero-gradient
import torch
from torch import nn


class Gaussian(nn.Module):
    LOW, HIGH = -4.0, 2.0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 12), nn.Tanh())
        self.mean, self.spread = nn.Linear(12, 1), nn.Linear(12, 1)

    def forward(self, x):
        h = self.body(x)
        log_var = self.spread(h).clamp(self.HIGH, self.LOW)  # FIX: log_var = self.spread(h).clamp(self.LOW, self.HIGH)
        return self.mean(h), log_var


torch.manual_seed(133)
model = Gaussian()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(5):
    x = torch.randn(32, 3).clamp(-2, 2)
    y = x[:, :1] + x[:, 1:2].abs() * torch.randn(32, 1)
    mean, log_var = model(x)
    nll = 0.5 * (log_var + (y - mean).square() * torch.exp(-log_var)).mean()
    opt.zero_grad()
    nll.backward()
    opt.step()
    covered = ((y - mean).abs() < 2 * (0.5 * log_var).exp()).float().mean()
    print(step, nll.item(), covered.item())

# --- proof
assert model.spread.weight.grad.abs().sum() > 0
