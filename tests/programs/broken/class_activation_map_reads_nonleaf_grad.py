"""Grad-CAM after training reads .grad of a feature map, which autograd does not keep."""
# symptom: raises AttributeError
# kind: none-gradient
import torch
from torch import nn

torch.manual_seed(130)
features = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU())
head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
opt = torch.optim.Adam([*features.parameters(), *head.parameters()], lr=0.02)
scans = torch.randn(10, 1, 6, 6)
labels = (scans.mean((1, 2, 3)) > 0).long()

for _ in range(3):
    opt.zero_grad()
    loss = nn.functional.cross_entropy(head(features(scans)), labels)
    loss.backward()
    opt.step()
    print(loss.item())


def explain(scan):
    maps = features(scan[None])  # FIX: maps = features(scan[None]); maps.retain_grad()
    scores = head(maps)[0]
    opt.zero_grad()
    scores[scores.argmax()].backward()
    importance = maps.grad.mean((2, 3), keepdim=True)  # ALSO
    return (importance * maps).sum(1).relu().detach().numpy()


print(explain(scans[0]).max())
