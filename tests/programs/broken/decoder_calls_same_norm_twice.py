"""A transformer block copied and pasted: the first norm is used twice, the second never."""
# symptom: silent
# kind: unreachable-parameter
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)
        self.feed = nn.Sequential(nn.Linear(width, 16), nn.GELU(), nn.Linear(16, width))
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)  # ALSO

    def forward(self, x):
        mixed, weights = self.attend(x, x, x)
        self.attention_map = weights.detach()
        x = self.norm1(x + mixed)
        return self.norm1(x + self.feed(x))  # FIX: return self.norm2(x + self.feed(x))


torch.manual_seed(110)
model = nn.Sequential(nn.Embedding(9, 8), Block(8), Block(8), nn.Linear(8, 9))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(3):
    tokens = torch.randint(9, (4, 6))
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens.flip(1))
    opt.zero_grad(set_to_none=True)
    loss.backward()
    opt.step()
    print(step, loss.exp().item(), model[1].attention_map.max().item())

# --- proof
assert all(p.grad is not None for p in model.parameters())
