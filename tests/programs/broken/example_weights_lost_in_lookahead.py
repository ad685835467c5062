"""Learns a weight for each noisy example from a clean batch. The look-ahead update goes through
.data, so the clean loss has no path back to the example weights."""
# source: https://github.com/danieltan07/learning-to-reweight-examples/issues/2
# symptom: raises RuntimeError
# kind: graph-cut
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.manual_seed(118)
noisy_x, clean_x = torch.randn(16, 4), torch.randn(8, 4)
noisy_y, clean_y = (noisy_x[:, 0] > 0).long(), (clean_x[:, 0] > 0).long()
noisy_y[:4] = 1 - noisy_y[:4]
net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)


def example_weights():
    probe = torch.zeros(len(noisy_x), requires_grad=True)
    each = F.cross_entropy(net(noisy_x), noisy_y, reduction="none")
    slopes = torch.autograd.grad(each @ probe, list(net.parameters()), create_graph=True)
    ahead = {}
    for (name, weight), slope in zip(net.named_parameters(), slopes):
        ahead[name] = weight - 0.1 * slope.data  # FIX: ahead[name] = weight - 0.1 * slope
    clean_loss = F.cross_entropy(functional_call(net, ahead, clean_x), clean_y)
    (influence,) = torch.autograd.grad(clean_loss, probe)
    helpful = (-influence).clamp(min=0)
    return helpful / (helpful.sum() + 1e-8)


for _ in range(3):
    trust = example_weights()
    optimizer.zero_grad()
    (F.cross_entropy(net(noisy_x), noisy_y, reduction="none") @ trust).backward()
    optimizer.step()
