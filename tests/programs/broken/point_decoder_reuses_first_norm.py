"""A point decoder defines one normalisation for each stage and calls the first one twice."""
# source: https://github.com/ethz-asl/3dsnet/issues/2
# symptom: silent
# kind: unreachable-parameter
import torch
from torch import nn


class PointDecoder(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.lift = nn.Conv1d(2, width, 1, bias=False)
        self.lift_norm = nn.GroupNorm(2, width)
        self.mix = nn.Conv1d(width, width, 1, bias=False)
        self.mix_norm = nn.GroupNorm(2, width)  # ALSO
        self.to_xyz = nn.Conv1d(width, 3, 1)

    def forward(self, patch):
        hidden = self.lift_norm(self.lift(patch)).relu()
        hidden = self.lift_norm(self.mix(hidden)).relu()  # FIX: hidden = self.mix_norm(self.mix(hidden)).relu()
        return self.to_xyz(hidden).transpose(1, 2)


def chamfer(ours, theirs):
    gaps = (ours[:, :, None] - theirs[:, None]).square().sum(-1)
    return gaps.amin(1).mean() + gaps.amin(2).mean()


def fit(decoder, shapes, steps):
    optimizer = torch.optim.RMSprop(decoder.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        chamfer(decoder(torch.rand(len(shapes), 2, 16)), shapes).backward()
        optimizer.step()


torch.manual_seed(104)
decoder = PointDecoder()
fit(decoder, nn.functional.normalize(torch.randn(4, 20, 3), dim=-1), steps=3)

# --- proof
assert decoder.mix_norm.weight.grad is not None
