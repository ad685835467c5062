"""Calibrates the link lengths and encoder offsets of a planar arm. Each link's direction is
copied into a new tensor, so the lengths adapt and the offsets stay at zero."""
# source: https://discuss.pytorch.org/t/gradient-is-lost-when-use-torch-tensor-t1-t2/23261
# symptom: silent
# kind: graph-cut
import torch


def direction(angle):
    return torch.tensor([torch.cos(angle), torch.sin(angle)])  # FIX: return torch.stack([torch.cos(angle), torch.sin(angle)])


def fingertip(readings, lengths, offsets):
    position, heading = torch.zeros(2), 0.0
    for reading, length, offset in zip(readings, lengths, offsets):
        heading = heading + reading + offset
        position = position + length * direction(heading)
    return position


torch.manual_seed(102)
poses = torch.rand(6, 2) * 2.0
true_lengths, true_offsets = torch.tensor([1.1, 0.7]), torch.tensor([0.2, -0.1])
measured = torch.stack([fingertip(pose, true_lengths, true_offsets) for pose in poses])

lengths = torch.ones(2, requires_grad=True)
offsets = torch.zeros(2, requires_grad=True)
solver = torch.optim.Adam([lengths, offsets], lr=0.03)

for iteration in range(5):
    solver.zero_grad()
    predicted = torch.stack([fingertip(pose, lengths, offsets) for pose in poses])
    miss = (predicted - measured).square().sum(1).mean()
    miss.backward()
    solver.step()
    print(iteration, miss.item())

# --- proof
assert offsets.abs().min() > 0
