"""Each fold trains a deep copy of a template, with an optimizer built over the template."""
# symptom: silent
# kind: optimizer-mismatch
import copy

import torch
from torch import nn

torch.manual_seed(124)
x = torch.randn(30, 4)
y = x[:, :1] - x[:, 1:2].abs()
template = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


def run_fold(held_out):
    net = copy.deepcopy(template)  # ALSO
    opt = torch.optim.Adam(template.parameters(), lr=0.03)  # FIX: opt = torch.optim.Adam(net.parameters(), lr=0.03)
    for _ in range(4):
        net.zero_grad()
        loss = nn.functional.mse_loss(net(x[~held_out]), y[~held_out])
        loss.backward()
        opt.step()  # ALSO
    with torch.no_grad():
        return net, nn.functional.mse_loss(net(x[held_out]), y[held_out]).item()


folds = [run_fold(torch.arange(30) % 3 == k) for k in range(3)]
print("cross-validated error", sum(score for _, score in folds) / 3)

# --- proof
assert not torch.equal(folds[0][0][0].weight, template[0].weight)
