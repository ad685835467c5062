"""A Hamiltonian network differentiates its energy with respect to a slice taken after the forward pass."""
# symptom: raises RuntimeError
# kind: none-gradient
import torch
from torch import nn

torch.manual_seed(131)
energy = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
opt = torch.optim.Adam(energy.parameters(), lr=0.01)


def velocity(state):
    state = state.detach().requires_grad_()
    total = energy(state).sum()
    momentum = state[:, 1]  # ALSO
    dq = torch.autograd.grad(total, momentum, create_graph=True)[0]  # FIX: dq = torch.autograd.grad(total, state, create_graph=True)[0][:, 1]
    dp = -torch.autograd.grad(total, state, create_graph=True)[0][:, 0]
    return torch.stack([dq, dp], 1), momentum.detach().abs().max().item()


for step in range(4):
    state = torch.randn(20, 2)
    observed = torch.stack([state[:, 1], -state[:, 0].sin()], 1)
    predicted, fastest = velocity(state)
    loss = (predicted - observed).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), fastest)
