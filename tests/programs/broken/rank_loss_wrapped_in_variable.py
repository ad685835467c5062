"""A ranking loss ported from old code wraps its result in a Variable. Training runs; nothing improves."""
# symptom: silent
# kind: detached-leaf
import torch
from torch import nn
from torch.autograd import Variable


class PairwiseHinge(nn.Module):
    def __init__(self, margin):
        super().__init__()
        self.margin = margin

    def forward(self, scores, grades):
        better = (grades[:, None] > grades[None]).float()
        gaps = scores[:, None] - scores[None]
        total = (better * torch.relu(self.margin - gaps)).sum() / better.sum()
        return Variable(total, requires_grad=True)  # FIX: return total


torch.manual_seed(109)
ranker = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1, bias=False), nn.Flatten(0))
criterion = PairwiseHinge(1.0)
optimizer = torch.optim.Adagrad(ranker.parameters(), lr=0.1)

for query in range(5):
    documents = Variable(torch.randn(10, 6))
    grades = Variable(documents[:, 0].round())
    scores = ranker(documents)
    loss = criterion(scores, grades)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    top = scores.data.topk(3).indices
    print(query, loss.item(), grades[top].tolist())

# --- proof
assert ranker[0].weight.grad is not None
