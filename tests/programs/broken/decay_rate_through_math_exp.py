"""A drug-concentration model with a learnt elimination rate. The half-life printed never changes."""
# symptom: silent
# kind: graph-cut
import math

import torch
from torch import nn


class OneCompartment(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_rate = nn.Parameter(torch.tensor(-2.0))
        self.peak = nn.Linear(3, 1)

    def half_life(self):
        return math.log(2) / math.exp(self.log_rate.item())

    def forward(self, patient, hours):
        rate = math.exp(self.log_rate)  # FIX: rate = torch.exp(self.log_rate)
        return self.peak(patient) * torch.exp(-rate * hours)


torch.manual_seed(102)
patients = torch.rand(20, 3)
hours = torch.linspace(0, 8, 9)
measured = patients.sum(1, keepdim=True) * torch.exp(-0.5 * hours)
model = OneCompartment()
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.02)

for it in range(5):
    optimizer.zero_grad()
    error = nn.functional.mse_loss(model(patients, hours), measured)
    error.backward()
    optimizer.step()
    print(f"{it}: rmse {math.sqrt(error.item()):.3f}, half-life {model.half_life():.2f} h")

# --- proof
assert model.log_rate.item() != -2.0
