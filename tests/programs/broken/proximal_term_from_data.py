"""Local training for a federated client. The proximal term is computed from .data, so it raises
the reported loss and does not hold the client near the server's weights."""
# source: https://github.com/yjlee22/FedShare/pull/2
# symptom: silent
# kind: constant-loss-term
import copy

import torch
from torch import nn


def train_client(server, features, labels, mu):
    client = copy.deepcopy(server)
    anchors = [p.detach().clone() for p in server.parameters()]
    optimizer = torch.optim.SGD(client.parameters(), lr=0.2)
    for _ in range(4):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(client(features), labels)
        for weight, anchor in zip(client.parameters(), anchors):
            drift = weight.data - anchor  # FIX: drift = weight - anchor
            loss += mu / 2 * drift.square().sum()  # ALSO
        loss.backward()
        optimizer.step()
    return client.state_dict()


torch.manual_seed(109)
server = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
shards = [(torch.randn(12, 6) + shift, torch.randint(3, (12,))) for shift in (-1.0, 1.0)]

for _ in range(2):
    uploads = [train_client(server, *shard, mu=1.0) for shard in shards]
    merged = {key: sum(upload[key] for upload in uploads) / len(uploads) for key in uploads[0]}
    server.load_state_dict(merged)

# --- proof
free, tethered = (train_client(server, *shards[0], mu=mu)["0.weight"] for mu in (0.0, 1.0))
assert not torch.equal(free, tethered)
