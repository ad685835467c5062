"""A normalising flow's own batch normalisation folds live statistics into its buffers, which
then hold on to the graph of every step."""
# source: https://github.com/bayesiains/nflows/issues/10
# symptom: silent
# kind: graph-leak
import torch
from torch import nn


class Whiten(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(size), torch.ones(size)]))

    def forward(self, points):
        moments = self.moments
        if self.training:
            moments = torch.stack([points.mean(0), points.var(0)])  # ALSO
            self.moments.mul_(0.9).add_(moments, alpha=0.1)  # FIX: self.moments.mul_(0.9).add_(moments.detach(), alpha=0.1)
        mean, variance = moments[0], moments[1] + 1e-5
        return (points - mean) * variance.rsqrt(), -0.5 * variance.log().sum()


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
        self.whiten = Whiten(2)

    def forward(self, points):
        kept, moved = points.chunk(2, dim=1)
        latent, log_det = self.whiten(torch.cat([kept, moved - self.shift(kept)], dim=1))
        return log_det - 0.5 * latent.square().sum(1)


torch.manual_seed(112)
flow = Flow()
optimizer = torch.optim.Adam(flow.parameters(), lr=1e-2)
for _ in range(8):
    banana = torch.randn(32, 2)
    banana[:, 1] += banana[:, 0] ** 2
    optimizer.zero_grad()
    (-flow(banana).mean()).backward()
    optimizer.step()

# --- proof
assert flow.whiten.moments.grad_fn is None
