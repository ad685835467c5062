"""Deep hashing: the codes are binarised with sign before the similarity loss. The encoder never moves."""
# symptom: silent
# kind: zero-gradient
import torch
from torch import nn

torch.manual_seed(132)
BITS = 8
encoder = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, BITS))
opt = torch.optim.Adam(encoder.parameters(), lr=0.01)
group = torch.arange(24) % 4
items = torch.randn(4, 10)[group] + 0.3 * torch.randn(24, 10)
similar = (group[:, None] == group).float() * 2 - 1


@torch.no_grad()
def precision_at_one():
    bits = encoder(items).sign()
    agreement = (bits @ bits.T).fill_diagonal_(-BITS)
    return (group[agreement.argmax(1)] == group).float().mean().item()


for epoch in range(5):
    codes = torch.sign(encoder(items))  # FIX: codes = torch.tanh(encoder(items))
    loss = (codes @ codes.T / BITS - similar).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(epoch, loss.item(), precision_at_one())

# --- proof
assert encoder[0].weight.grad.abs().sum() > 0
