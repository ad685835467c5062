"""Weather features are meant to be added to a demand forecast, but `add` returns its result."""
# symptom: silent
# kind: unreachable-parameter
import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.GRU(1, 8, batch_first=True)
        self.weather = nn.Linear(3, 8)
        self.out = nn.Linear(8, 1)

    def forward(self, past, weather):
        _, last = self.history(past)
        state = last[0]
        state.add(self.weather(weather))  # FIX: state = state.add(self.weather(weather))
        return self.out(state).squeeze(1)


def main():
    torch.manual_seed(111)
    past, weather = torch.randn(16, 7, 1), torch.randn(16, 3)
    demand = past.mean((1, 2)) + weather[:, 0]
    net = Forecaster()
    opt = torch.optim.Adam(net.parameters(), 0.02)
    for epoch in range(4):
        opt.zero_grad()
        loss = nn.functional.huber_loss(net(past, weather), demand)
        loss.backward()
        opt.step()
        with torch.no_grad():
            print(epoch, (net(past, weather) - demand).abs().mean().item())
    return net


trained = main()

# --- proof
assert trained.weather.weight.grad is not None
