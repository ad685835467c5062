"""Fine-tuning: the classifier is swapped for one with the right number of classes after the optimizer is built."""
# symptom: silent
# kind: optimizer-mismatch
from collections import OrderedDict

import torch
from torch import nn

torch.manual_seed(123)
model = nn.Sequential(OrderedDict(
    conv=nn.Conv2d(1, 4, 3), act=nn.ReLU(), pool=nn.AdaptiveAvgPool2d(2), flat=nn.Flatten(),
    fc=nn.Linear(16, 10),
))
images, labels = torch.randn(18, 1, 6, 6), torch.arange(18) % 3

optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)  # FIX: model.fc = nn.Linear(model.fc.in_features, 3)
model.fc = nn.Linear(model.fc.in_features, 3)  # FIX: optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
initial = model.fc.weight.detach().clone()

for epoch in range(3):
    right = 0
    for xb, yb in zip(images.split(6), labels.split(6)):
        model.zero_grad()
        logits = model(xb)
        nn.functional.cross_entropy(logits, yb).backward()
        optimizer.step()
        right += (logits.data.max(1)[1] == yb).sum().item()
    schedule.step()
    print(epoch, right / len(labels))

# --- proof
assert not torch.equal(model.fc.weight, initial)
