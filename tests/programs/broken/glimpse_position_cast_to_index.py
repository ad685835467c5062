"""A locator says where to look in a signal and a classifier reads that window. The locator never learns."""
# symptom: silent
# kind: graph-cut
import torch
from torch import nn

torch.manual_seed(105)
SIZE, WINDOW = 24, 4


def read_at(signal, position):
    return signal.gather(1, position.long())  # FIX: return (torch.relu(1 - (position[..., None] - torch.arange(SIZE)).abs()) * signal[:, None]).sum(-1)


class Glimpse(nn.Module):
    def __init__(self):
        super().__init__()
        self.locator = nn.Sequential(nn.Linear(SIZE, 1), nn.Sigmoid())
        self.classifier = nn.Linear(WINDOW, 2)

    def forward(self, signal):
        start = self.locator(signal) * (SIZE - WINDOW)
        window = read_at(signal, start + torch.arange(WINDOW))
        return self.classifier(window), start.detach()


signals = torch.randn(30, SIZE).cumsum(1) / 3
labels = (signals[:, 18] > 0).long()
model = Glimpse()
opt = torch.optim.AdamW(model.parameters(), lr=0.02)
for epoch in range(4):
    logits, starts = model(signals)
    loss = nn.functional.cross_entropy(logits, labels)
    loss.backward()
    opt.step()
    opt.zero_grad()
    print(epoch, loss.item(), "looks at", starts.mean().int().item())

# --- proof
_m = Glimpse()
_m(signals)[0].sum().backward()
assert _m.locator[0].weight.grad is not None
