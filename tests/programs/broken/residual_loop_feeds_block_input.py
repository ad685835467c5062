"""A time-conditioned residual block hands its own input to every layer of a loop, so only the
last layer's result survives and the convolution before it is never trained."""
# source: https://github.com/cyclomon/UNSB/issues/29
# symptom: silent
# kind: unreachable-parameter
import torch
from torch import nn


class TimedBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.front = nn.ModuleList([
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.InstanceNorm2d(channels),
            nn.LeakyReLU(0.2),
        ])
        self.clock = nn.Linear(1, channels)
        self.back = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, image, time):
        hidden = image
        for layer in self.front:
            hidden = layer(image)  # FIX: hidden = layer(hidden)
        hidden = hidden + self.clock(time)[:, :, None, None]
        return image + self.back(hidden)


torch.manual_seed(105)
block = TimedBlock(3)
optimizer = torch.optim.Adam(block.parameters(), lr=2e-3, betas=(0.5, 0.999))

for clean in torch.rand(4, 2, 3, 6, 6):
    time = torch.rand(2, 1)
    noisy = clean + time[:, :, None, None] * torch.randn_like(clean)
    loss = nn.functional.l1_loss(block(noisy, time), clean)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# --- proof
assert block.front[0].weight.grad is not None
