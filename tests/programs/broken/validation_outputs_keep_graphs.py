"""Validation runs with grad mode on and keeps every output for a final ensemble. Memory grows each step."""
# symptom: silent
# kind: graph-leak
import torch
from torch import nn

torch.manual_seed(121)
net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
x_train, x_valid = torch.randn(96, 10), torch.randn(40, 10)
y_train, y_valid = x_train[:, :3].argmax(1), x_valid[:, :3].argmax(1)
train_curve, snapshots = [], []


def validate():
    net.eval()
    probabilities = net(x_valid).softmax(1)  # FIX: probabilities = net(x_valid).softmax(1).detach()
    snapshots.append(probabilities)  # ALSO
    net.train()
    return (probabilities.argmax(1) == y_valid).float().mean().item()


for epoch in range(12):
    loss = nn.functional.cross_entropy(net(x_train), y_train)
    opt.zero_grad()
    loss.backward()
    opt.step()
    train_curve.append(loss.detach())
    print(epoch, validate())

vote = torch.stack(snapshots).mean(0).argmax(1)
print("snapshot ensemble", (vote == y_valid).float().mean().item())

# --- proof
assert all(s.grad_fn is None for s in snapshots)
