"""A tabular model keeps one embedding per categorical column in a plain list. They stay random."""
# symptom: silent
# kind: optimizer-mismatch
import torch
from torch import nn


class Tabular(nn.Module):
    def __init__(self, cardinalities, numeric):
        super().__init__()
        self.widths = [min(4, n) for n in cardinalities]
        self.tables = [nn.Embedding(n, w) for n, w in zip(cardinalities, self.widths)]  # FIX: self.tables = nn.ModuleList(nn.Embedding(n, w) for n, w in zip(cardinalities, self.widths))
        self.norm = nn.BatchNorm1d(numeric)
        self.mlp = nn.Sequential(nn.Linear(sum(self.widths) + numeric, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, categories, numbers):
        columns = [table(categories[:, i]) for i, table in enumerate(self.tables)]
        return self.mlp(torch.cat([*columns, self.norm(numbers)], 1)).squeeze(1)


torch.manual_seed(125)
categories = torch.stack([torch.randint(n, (40,)) for n in (3, 7, 5)], 1)
numbers = torch.randn(40, 2)
churned = (categories[:, 1] % 2).float()
model = Tabular([3, 7, 5], 2)
before = model.tables[1].weight.detach().clone()
opt = torch.optim.AdamW(model.parameters(), lr=0.02)  # ALSO
for epoch in range(4):
    opt.zero_grad()
    logits = model(categories, numbers)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, churned)
    loss.backward()
    opt.step()
    print(epoch, loss.item(), ((logits > 0) == churned).float().mean().item())

# --- proof
assert not torch.equal(model.tables[1].weight, before)
