"""A click-through model converts its dense weight after wrapping it. The attribute is a plain
copy, absent from the optimizer and from checkpoints."""
# source: https://github.com/shenweichen/DeepCTR-Torch/issues/87
# symptom: silent
# kind: non-leaf-parameter
import numpy as np
import torch
from torch import nn


class WideModel(nn.Module):
    def __init__(self, vocabularies, dense_columns, rng):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 1) for size in vocabularies)
        start = torch.from_numpy(rng.normal(0, 0.01, dense_columns))
        self.dense_weight = nn.Parameter(start).to(torch.float32)  # FIX: self.dense_weight = nn.Parameter(start.to(torch.float32))

    def forward(self, categories, dense):
        looked_up = [table(column) for table, column in zip(self.tables, categories.T)]
        return torch.cat(looked_up, dim=1).sum(1) + dense @ self.dense_weight


torch.manual_seed(113)
rng = np.random.default_rng(113)
model = WideModel([5, 9], dense_columns=3, rng=rng)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
criterion = nn.BCEWithLogitsLoss()

for _ in range(4):
    categories = torch.from_numpy(rng.integers(0, [5, 9], (16, 2)))
    dense = torch.randn(16, 3)
    optimizer.zero_grad()
    criterion(model(categories, dense), (dense[:, 0] > 0).float()).backward()
    optimizer.step()

# --- proof
assert "dense_weight" in model.state_dict()
