"""REINFORCE on a corridor. The list of log-probabilities is never emptied, so the second episode fails."""
# symptom: raises RuntimeError
# kind: freed-graph
import torch
from torch import nn


class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 2))
        self.opt = torch.optim.Adam(self.net.parameters(), lr=0.02)
        self.log_probs, self.rewards = [], []

    def act(self, place):
        log_p = self.net(torch.tensor([place / 4])).log_softmax(0)  # ALSO
        action = torch.multinomial(log_p.detach().exp(), 1).item()
        self.log_probs.append(log_p[action])  # ALSO
        return action

    def learn(self):
        returns = torch.tensor(self.rewards).flip(0).cumsum(0).flip(0)
        loss = -sum(lp * g for lp, g in zip(self.log_probs, returns))
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        self.rewards = []  # FIX: self.log_probs, self.rewards = [], []
        return returns[0].item()


torch.manual_seed(120)
agent = Agent()
for episode in range(3):
    place = 0
    for _ in range(5):
        place += 2 * agent.act(place) - 1
        agent.rewards.append(0.1 + place / 4)
    print(episode, agent.learn())
