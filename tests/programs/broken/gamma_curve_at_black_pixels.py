"""An exposure network is compared with its target after gamma encoding. The loss is finite, then the weights are NaN."""
# symptom: silent
# kind: non-finite-gradient
import torch
from torch import nn

torch.manual_seed(134)
exposure = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1), nn.Softplus())
opt = torch.optim.Adam(exposure.parameters(), lr=0.01)


def encode(linear):
    return linear ** (1 / 2.2)  # FIX: return (linear + 1e-4) ** (1 / 2.2)


def photographs():
    for index in range(4):
        raw = torch.rand(2, 3, 6, 6) * 0.3 + 0.01
        if index >= 2:
            raw[..., 0, :] = 0  # letterboxed frames
        yield raw, raw * 3


for raw, bright in photographs():
    corrected = raw * exposure(raw)
    loss = (encode(corrected) - encode(bright)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print("psnr", -10 * torch.log10(loss.detach()).item())

# --- proof
assert all(p.isfinite().all() for p in exposure.parameters())
