"""Inverting a frozen generator: the latent code is scaled after it was made trainable."""
# symptom: raises ValueError
# kind: non-leaf-parameter
import torch
from torch import nn

torch.manual_seed(122)
generator = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 25), nn.Tanh())
generator.requires_grad_(False).eval()
with torch.no_grad():
    photo = generator(torch.randn(1, 4))


def invert(target, steps=6):
    code = torch.randn(1, 4, requires_grad=True) * 0.1  # FIX: code = (torch.randn(1, 4) * 0.1).requires_grad_()
    brightness = torch.zeros(1, requires_grad=True)
    opt = torch.optim.Adam([code, brightness], lr=0.1)
    for step in range(steps):
        opt.zero_grad()
        distance = (generator(code) + brightness - target).square().mean()
        (distance + 1e-3 * code.square().sum()).backward()
        opt.step()
        print(step, distance.item())
    return code.detach()


found = invert(photo)
print(found.numpy().round(2))
