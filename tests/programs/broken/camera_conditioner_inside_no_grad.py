"""Conditions a denoiser on several camera views. The block meant to freeze the image tower also
covers the camera embedding and the projection, which therefore never learn."""
# source: https://github.com/hancyran/LiDAR-Diffusion/issues/25
# symptom: silent
# kind: graph-cut
import torch
from torch import nn


class Conditioner(nn.Module):
    def __init__(self, cameras):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(10, 8), nn.GELU()).requires_grad_(False)
        self.camera_code = nn.Parameter(0.1 * torch.randn(cameras, 8))
        self.project = nn.Linear(8, 4)

    def forward(self, views):
        with torch.no_grad():  # FIX: with torch.enable_grad():
            features = torch.stack([self.tower(view) for view in views], dim=1)
            tagged = features + self.camera_code  # ALSO
            context = self.project(tagged)  # ALSO
        return context.flatten(1)


torch.manual_seed(101)
conditioner = Conditioner(cameras=3)
denoiser = nn.Sequential(nn.Linear(6 + 12, 16), nn.SiLU(), nn.Linear(16, 6))
trainable = [p for p in conditioner.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW([*trainable, *denoiser.parameters()], lr=1e-2)

for _ in range(4):
    scans, noise = torch.randn(2, 8, 6)
    context = conditioner(torch.randn(3, 8, 10))
    guess = denoiser(torch.cat([scans + noise, context], dim=1))
    loss = nn.functional.mse_loss(guess, noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# --- proof
assert all(p.grad is not None for p in trainable)
