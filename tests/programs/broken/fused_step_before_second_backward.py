"""An encoder is stepped on its own loss before a second loss, built earlier, is differentiated through it.
With the fused optimizer there is no error, and the second gradient is computed with the new weights."""
# symptom: silent
# kind: hidden-write
import copy

import torch
from torch import nn

torch.manual_seed(115)
augmenter = nn.Linear(4, 4)
encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt_encoder = torch.optim.Adam(encoder.parameters(), lr=0.1, fused=True)
opt_augmenter = torch.optim.Adam(augmenter.parameters(), lr=0.01, fused=True)

for step in range(3):
    x = torch.randn(16, 4)
    y = x[:, :1] * x[:, 1:2]
    snapshot = copy.deepcopy(nn.Sequential(augmenter, encoder))
    shifted = augmenter(x)
    fit = (encoder(shifted.detach()) - y).square().mean()
    hardness = -(encoder(shifted) - y).square().mean()  # ALSO

    opt_encoder.zero_grad()
    fit.backward()
    opt_encoder.step()  # FIX: pass

    opt_augmenter.zero_grad()
    hardness.backward(inputs=list(augmenter.parameters()))  # FIX: hardness.backward(inputs=list(augmenter.parameters())); opt_encoder.step()
    opt_augmenter.step()
    print(step, fit.item(), hardness.item())

# --- proof
(_g,) = torch.autograd.grad(-(snapshot(x) - y).square().mean(), snapshot[0].weight)
assert torch.allclose(_g, augmenter.weight.grad, atol=1e-6)
