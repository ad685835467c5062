"""A network predicts the joint angle and the reach of a planar arm. The reach is learnt, the angle never."""
# symptom: silent
# kind: graph-cut
import torch
from torch import nn

torch.manual_seed(101)
angle_net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
reach_net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1), nn.Softplus())
opt = torch.optim.Adam([*angle_net.parameters(), *reach_net.parameters()], lr=0.02)
REST = torch.tensor([1.0, 0.0])


def rotation(theta):
    c, s = torch.cos(theta), torch.sin(theta)
    return torch.tensor([[c, -s], [s, c]])  # FIX: return torch.stack([c, -s, s, c]).view(2, 2)


def tip(goal):
    turn = rotation(angle_net(goal).squeeze())
    return turn @ REST * reach_net(goal)


goals = torch.randn(6, 2)
for epoch in range(4):
    tips = torch.stack([tip(goal) for goal in goals])
    miss = (tips - goals).norm(dim=1)
    opt.zero_grad()
    miss.mean().backward()
    opt.step()
    spread = torch.tensor([miss.min().item(), miss.max().item()])
    print(epoch, spread, "within reach:", int((miss < 0.5).sum()))

# --- proof
assert angle_net[0].weight.grad is not None
