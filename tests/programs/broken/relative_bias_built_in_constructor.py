"""The table of relative position biases is looked up once, in the constructor. The second step fails."""
# symptom: raises RuntimeError
# kind: freed-graph
import torch
from torch import nn


class WindowAttention(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.table = nn.Parameter(0.02 * torch.randn(2 * size - 1))
        offsets = torch.arange(size)[:, None] - torch.arange(size) + size - 1
        self.register_buffer("offsets", offsets)
        self.position_bias = self.table[offsets]  # FIX: pass

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / q.shape[-1] ** 0.5
        scores = scores + self.position_bias  # FIX: scores = scores + self.table[self.offsets]
        return scores.softmax(-1) @ v


torch.manual_seed(119)
layer = WindowAttention(6, 5)
opt = torch.optim.Adam(layer.parameters(), lr=0.01)
for step in range(3):
    x = torch.randn(4, 5, 6)
    loss = nn.functional.mse_loss(layer(x), x.roll(1, 1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), layer.table.detach().std().item())
