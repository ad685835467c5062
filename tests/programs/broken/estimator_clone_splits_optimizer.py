"""An estimator is cloned one attribute at a time. The cloned optimizer gets its own copies of the
weights, so fitting the clone changes nothing."""
# source: https://github.com/skorch-dev/skorch/issues/317
# symptom: silent
# kind: optimizer-mismatch
import copy

import torch
from torch import nn


class Regressor:
    def __init__(self, module, optimizer=None):
        self.module = module
        self.optimizer = optimizer or torch.optim.SGD(module.parameters(), lr=0.05)

    def clone(self):
        module, optimizer = copy.deepcopy(self.module), copy.deepcopy(self.optimizer)  # FIX: module, optimizer = copy.deepcopy((self.module, self.optimizer))
        return Regressor(module, optimizer)

    def partial_fit(self, inputs, targets, epochs=3):
        history = []
        for _ in range(epochs):
            self.optimizer.zero_grad()
            loss = nn.functional.mse_loss(self.module(inputs), targets)
            loss.backward()
            self.optimizer.step()  # ALSO
            history.append(loss.item())
        return history


torch.manual_seed(114)
inputs = torch.randn(20, 4)
targets = inputs @ torch.randn(4, 1)
parent = Regressor(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)))
parent.partial_fit(inputs, targets)
child = parent.clone()
history = child.partial_fit(inputs, targets)
print(history)

# --- proof
assert history[-1] < history[0]
