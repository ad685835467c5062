"""A perceptual loss collects activations with a forward hook that detaches them. The term is
added to the pixel loss and has no effect on the autoencoder."""
# source: https://github.com/myscience/open-genie/issues/6
# symptom: silent
# kind: constant-loss-term
import torch
import torch.nn.functional as F
from torch import nn


class PerceptualDistance:
    def __init__(self):
        layers = nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Tanh()
        self.judge = nn.Sequential(*layers).requires_grad_(False)
        self.seen = []
        for index in (1, 3):
            self.judge[index].register_forward_hook(self.record)

    def record(self, module, inputs, output):
        self.seen.append(output.detach())  # FIX: self.seen.append(output)

    def activations(self, frames):
        self.judge(frames)
        found, self.seen = self.seen, []
        return found

    def __call__(self, rebuilt, original):
        pairs = zip(self.activations(rebuilt), self.activations(original))
        return torch.stack([F.mse_loss(ours, theirs) for ours, theirs in pairs]).mean()


torch.manual_seed(110)
codec = nn.Sequential(nn.Conv2d(1, 3, 2, 2), nn.SiLU(), nn.ConvTranspose2d(3, 1, 2, 2))
perceptual = PerceptualDistance()
optimizer = torch.optim.Adam(codec.parameters(), lr=1e-2)

for frames in torch.rand(3, 4, 1, 8, 8):
    rebuilt = codec(frames)
    loss = F.l1_loss(rebuilt, frames) + 0.5 * perceptual(rebuilt, frames)  # ALSO
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# --- proof
assert perceptual(codec(frames), frames).requires_grad
