"""A relational graph layer keeps one transform for each edge type in an ordinary dict, where
parameters() does not find them."""
# source: https://github.com/pytorch/pytorch/issues/632
# symptom: silent
# kind: optimizer-mismatch
import torch
from torch import nn

RELATIONS = ("cites", "wrote", "reviewed")


class RelationalNet(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.own = nn.Linear(width, width)
        self.by_relation = {name: nn.Linear(width, width) for name in RELATIONS}  # FIX: self.by_relation = nn.ModuleDict({name: nn.Linear(width, width) for name in RELATIONS})
        self.classify = nn.Linear(width, classes)

    def forward(self, nodes, edges):
        state = self.own(nodes)
        for name, (senders, receivers) in edges.items():
            state = state.index_add(0, receivers, self.by_relation[name](nodes[senders]))
        return self.classify(state.relu())


torch.manual_seed(115)
nodes, topics = torch.randn(12, 5), torch.randint(3, (12,))
edges = {name: torch.randint(12, (2, 15)) for name in RELATIONS}
net = RelationalNet(5, 3)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)  # ALSO
before = net.by_relation["cites"].weight.detach().clone()

for _ in range(4):
    net.zero_grad()
    nn.functional.cross_entropy(net(nodes, edges), topics).backward()
    optimizer.step()

# --- proof
assert not torch.equal(before, net.by_relation["cites"].weight)
