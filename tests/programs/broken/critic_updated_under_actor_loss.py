"""An actor-critic trainer builds both losses and then updates the critic first, changing weights
that the actor's loss still needs."""
# source: https://github.com/rail-berkeley/rlkit/pull/109
# symptom: raises RuntimeError
# kind: inplace-conflict
import torch
from torch import nn


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Linear(12, outputs))


class Trainer:
    def __init__(self):
        self.actor, self.critic = mlp(4, 2), mlp(6, 1)
        self.optimizers = {
            "actor": torch.optim.Adam(self.actor.parameters(), lr=1e-3),
            "critic": torch.optim.Adam(self.critic.parameters(), lr=1e-3),
        }

    def value(self, states, actions):
        return self.critic(torch.cat([states, actions], dim=1)).squeeze(1)

    def update(self, states, actions, rewards, following):
        with torch.no_grad():
            target = rewards + 0.95 * self.value(following, self.actor(following).tanh())
        losses = {
            "critic": (self.value(states, actions) - target).square().mean(),
            "actor": -self.value(states, self.actor(states).tanh()).mean(),
        }
        for name in ("critic", "actor"):  # FIX: for name in ("actor", "critic"):
            self.optimizers[name].zero_grad()
            losses[name].backward()
            self.optimizers[name].step()  # ALSO


torch.manual_seed(107)
trainer = Trainer()
for _ in range(3):
    trainer.update(torch.randn(8, 4), torch.rand(8, 2), torch.randn(8), torch.randn(8, 4))
