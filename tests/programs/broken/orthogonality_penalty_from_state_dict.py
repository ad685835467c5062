"""An orthogonality penalty is computed from state_dict(). It shows in the loss and changes nothing."""
# symptom: silent
# kind: constant-loss-term
import torch
from torch import nn

torch.manual_seed(117)
net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.05)


def orthogonality(model):
    penalty = 0
    for name, weight in model.state_dict().items():  # FIX: for name, weight in model.named_parameters():
        if name.endswith("weight"):
            penalty = penalty + (weight @ weight.T - torch.eye(len(weight))).square().sum()  # ALSO
    return penalty


x = torch.randn(32, 6)
y = (x.sum(1) > 0).long()
best, best_state = float("inf"), None
for epoch in range(4):
    task = nn.functional.cross_entropy(net(x), y)
    loss = task + 0.1 * orthogonality(net)  # ALSO
    opt.zero_grad()
    loss.backward()
    opt.step()
    if task.item() < best:
        best = task.item()
        best_state = {k: v.clone() for k, v in net.state_dict().items()}
print(best)

# --- proof
assert orthogonality(net).requires_grad
