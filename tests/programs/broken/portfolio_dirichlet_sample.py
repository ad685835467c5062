"""A policy draws portfolio weights from a Dirichlet and maximises the wealth they earn directly.
Only the leverage head trains."""
# symptom: silent
# kind: graph-cut
import torch
from torch import nn
from torch.distributions import Dirichlet, Normal

torch.manual_seed(106)
ASSETS = 4
market = Normal(torch.linspace(-0.02, 0.05, ASSETS), 0.05)
policy = nn.ModuleDict({
    "allocation": nn.Sequential(nn.Linear(ASSETS, ASSETS), nn.Softplus()),
    "leverage": nn.Sequential(nn.Linear(ASSETS, 1), nn.Sigmoid()),
})
opt = torch.optim.Adam(policy.parameters(), lr=0.03)


def episode(days=3, paths=16):
    wealth = torch.ones(paths)
    returns = market.sample((paths,))
    for _ in range(days):
        belief = Dirichlet(policy["allocation"](returns) + 0.5)
        weights = belief.sample()  # FIX: weights = belief.rsample()
        exposure = policy["leverage"](returns).squeeze(1)
        returns = market.sample((paths,))
        wealth = wealth * (1 + exposure * (weights * returns).sum(1))
    return wealth


for update in range(3):
    final = episode()
    opt.zero_grad()
    (-final.log().mean()).backward()
    opt.step()
    print("median wealth", final.detach().median().numpy())

# --- proof
assert policy["allocation"][0].weight.grad is not None
