"""Learnt task uncertainties are in the optimizer, but model.zero_grad() does not know them.
Their gradients add up for ever."""
# symptom: silent
# kind: step-order
import torch
from torch import nn

torch.manual_seed(128)
model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 2))
log_variance = nn.Parameter(torch.zeros(2))  # ALSO
optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [log_variance], "lr": 0.01}], lr=0.05)
x = torch.randn(32, 5)
y = torch.stack([x[:, 0], 3 * x[:, 1] * x[:, 2]], 1)
report = []

for step in range(8):
    model.zero_grad()  # FIX: optimizer.zero_grad()
    per_task = (model(x) - y).square().mean(0)
    precision = torch.exp(-log_variance)
    loss = (precision * per_task + log_variance).sum()
    loss.backward()  # ALSO
    optimizer.step()  # ALSO
    report.append(per_task.detach().tolist())

print(report[-1])
print("task weights", precision.detach().numpy())

# --- proof
assert torch.allclose(log_variance.grad, 1 - precision * per_task, atol=1e-4)
