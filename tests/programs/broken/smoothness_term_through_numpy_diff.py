"""A depth network has a smoothness term written with numpy. Changing its weight makes no difference."""
# symptom: silent
# kind: constant-loss-term
import numpy as np
import torch
from torch import nn

torch.manual_seed(118)
depth_net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ELU(), nn.Conv2d(4, 1, 3, padding=1))
opt = torch.optim.Adam(depth_net.parameters(), 5e-3)


def roughness(depth):
    grid = depth.detach().numpy()  # FIX: grid = depth
    across = abs(grid[..., 1:] - grid[..., :-1]).mean()
    down = abs(grid[..., 1:, :] - grid[..., :-1, :]).mean()
    return torch.as_tensor(across + down)  # ALSO


def worst_error(depth, truth):
    return np.percentile(np.abs((depth - truth).detach().numpy()), 95)


for step in range(4):
    image = torch.rand(4, 3, 8, 8)
    truth = image.mean(1, keepdim=True)
    depth = depth_net(image)
    terms = {"data": (depth - truth).abs().mean(), "smooth": 0.5 * roughness(depth)}
    loss = sum(terms.values())  # ALSO
    opt.zero_grad()
    loss.backward()
    opt.step()
    print({k: round(v.item(), 3) for k, v in terms.items()}, worst_error(depth, truth))

# --- proof
assert terms["smooth"].requires_grad
