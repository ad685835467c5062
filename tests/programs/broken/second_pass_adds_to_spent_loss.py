"""Sharpness-aware training of two tasks. The second pass keeps adding to the first pass's total,
whose graph has already been freed."""
# source: https://github.com/davda54/sam/issues/10
# symptom: raises RuntimeError
# kind: freed-graph
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(111)
trunk = nn.Sequential(nn.Linear(6, 10), nn.ELU())
heads = nn.ModuleList([nn.Linear(10, 3), nn.Linear(10, 2)])
weights = [*trunk.parameters(), *heads.parameters()]
optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.9)

for inputs in torch.randn(3, 8, 6):
    answers = [torch.randint(head.out_features, (8,)) for head in heads]
    total = 0
    shared = trunk(inputs)
    for head, answer in zip(heads, answers):
        total += F.cross_entropy(head(shared), answer)  # ALSO
    optimizer.zero_grad()
    total.backward()

    with torch.no_grad():
        length = torch.cat([w.grad.flatten() for w in weights]).norm()
        nudges = [0.05 * w.grad / length for w in weights]
        for w, nudge in zip(weights, nudges):
            w += nudge
    optimizer.zero_grad()

    shared = trunk(inputs)  # FIX: shared, total = trunk(inputs), 0
    for head, answer in zip(heads, answers):
        total += F.cross_entropy(head(shared), answer)  # ALSO
    total.backward()

    with torch.no_grad():
        for w, nudge in zip(weights, nudges):
            w -= nudge
    optimizer.step()
