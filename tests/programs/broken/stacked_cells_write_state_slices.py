"""A two-layer recurrent net keeps its layers' states in one tensor and assigns to its slices."""
# symptom: raises RuntimeError
# kind: inplace-conflict
import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.cells = nn.ModuleList(nn.GRUCell(width, width) for _ in range(depth))
        self.read = nn.Linear(width, 1)

    def forward(self, sequence):
        state = sequence.new_zeros(len(self.cells), *sequence.shape[1:])
        outputs = sequence.new_zeros(sequence.shape[:2])
        for t, x in enumerate(sequence):
            for depth, cell in enumerate(self.cells):
                x = cell(x, state[depth])  # FIX: x = cell(x, state[depth].clone())
                state[depth] = x  # ALSO
            outputs[t] = self.read(x).squeeze(1)
        return outputs


torch.manual_seed(113)
model = Stack(4, 2)
opt = torch.optim.RMSprop(model.parameters(), lr=0.01)
total = 0.0
for _ in range(3):
    sequence = torch.randn(5, 8, 4)
    loss = (model(sequence) - sequence[..., 0].cumsum(0)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.item()
print(total / 3)
