"""A pointer network builds a tour and marks each city as visited. Backward complains about a mask."""
# symptom: raises RuntimeError
# kind: inplace-conflict
import torch
from torch import nn

torch.manual_seed(112)
BATCH, CITIES = 6, 5
encoder, query = nn.Linear(2, 8), nn.Linear(8, 8)
opt = torch.optim.Adam([*encoder.parameters(), *query.parameters()], lr=0.01)


def build_tour(points):
    keys = encoder(points).tanh()
    current = keys.mean(1)
    visited = torch.zeros(BATCH, CITIES, dtype=torch.bool)
    order = torch.zeros(BATCH, CITIES, dtype=torch.long)
    log_prob = 0
    for position in range(CITIES):
        scores = torch.einsum("bcd,bd->bc", keys, query(current)).masked_fill(visited, -1e9)
        choice = torch.distributions.Categorical(logits=scores)
        city = choice.sample()
        log_prob = log_prob + choice.log_prob(city)
        order[:, position] = city
        visited.scatter_(1, city[:, None], True)  # FIX: visited = visited.scatter(1, city[:, None], True)
        current = keys[torch.arange(BATCH), city]
    return order, log_prob


for _ in range(3):
    points = torch.rand(BATCH, CITIES, 2)
    order, log_prob = build_tour(points)
    path = points.gather(1, order[..., None].expand(-1, -1, 2))
    length = (path - path.roll(1, 1)).norm(dim=2).sum(1)
    opt.zero_grad()
    ((length - length.mean()) * log_prob).mean().backward()
    opt.step()
    print(length.mean().item())
