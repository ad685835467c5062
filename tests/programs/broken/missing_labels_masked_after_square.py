"""Assay results that were not measured are NaN and are left out with nanmean. The loss is fine; the gradient is not."""
# symptom: silent
# kind: non-finite-gradient
import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(135)
torch.manual_seed(135)
fingerprints = rng.normal(size=(24, 8)).astype("float32")
assays = fingerprints[:, :3] * 2
assays[rng.random(assays.shape) < 0.2] = np.nan
x, y = torch.from_numpy(fingerprints), torch.from_numpy(assays)

model = nn.Sequential(nn.Linear(8, 12), nn.SiLU(), nn.Linear(12, 3))
opt = torch.optim.Adam(model.parameters(), lr=0.01)


def masked_error(predicted, measured):
    difference = predicted - measured  # FIX: difference = (predicted - measured)[~measured.isnan()]
    squared = difference ** 2  # ALSO
    return squared.nanmean()


for epoch in range(3):
    opt.zero_grad()
    predicted = model(x)
    loss = masked_error(predicted, y)
    loss.backward()
    opt.step()
    print(epoch, loss.item(), np.nansum(np.abs(predicted.detach().numpy() - assays)))

# --- proof
assert all(p.isfinite().all() for p in model.parameters())
