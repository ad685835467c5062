"""A trainer's step helper clears gradients only on request, and the loop does not ask. Every
update uses the sum of all gradients so far."""
# source: https://github.com/tenstorrent/tt-blacksmith/pull/711
# symptom: silent
# kind: step-order
import torch
from torch import nn


class Trainer:
    def __init__(self, model, accumulate):
        self.model, self.accumulate = model, accumulate
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def apply_update(self, clear=False):
        self.optimizer.step()  # ALSO
        self.schedule.step()
        if clear:
            self.optimizer.zero_grad()

    def fit(self, batches):
        for count, tokens in enumerate(batches, start=1):
            logits = self.model(tokens[:, :-1]).transpose(1, 2)
            loss = nn.functional.cross_entropy(logits, tokens[:, 1:])
            (loss / self.accumulate).backward()  # ALSO
            if count % self.accumulate == 0:
                self.apply_update()  # FIX: self.apply_update(clear=True)


torch.manual_seed(116)
bigram = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))
Trainer(bigram, accumulate=2).fit(torch.randint(11, (8, 4, 6)))

# --- proof
assert all(p.grad is None for p in bigram.parameters())
