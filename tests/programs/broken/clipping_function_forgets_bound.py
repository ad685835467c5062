"""A hand-written clipped activation with a learnt upper bound. The bound never moves."""
# symptom: silent
# kind: graph-cut
import torch
from torch import nn


class Clip(torch.autograd.Function):  # ALSO
    @staticmethod
    def forward(ctx, x, bound, leak):
        ctx.save_for_backward(x, bound)
        ctx.leak = leak
        return torch.minimum(x.clamp(min=0), bound)

    @staticmethod
    def backward(ctx, grad):  # ALSO
        x, bound = ctx.saved_tensors
        inside = (x > 0) & (x < bound)
        grad_x = torch.where(inside, grad, ctx.leak * grad)
        return grad_x, None, None  # FIX: return grad_x, (grad * (x >= bound)).sum(), None


class BoundedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 10), nn.Linear(10, 3)
        self.bound = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.last(Clip.apply(self.first(x), self.bound, 0.01))  # ALSO


torch.manual_seed(107)
x = torch.randn(24, 5)
y = x[:, :3].argmax(1)
net = BoundedNet()
opt = torch.optim.SGD(net.parameters(), lr=0.2)
for _ in range(4):
    opt.zero_grad()
    loss = nn.functional.cross_entropy(net(x), y)
    loss.backward()
    opt.step()
    print(loss.item(), net.bound.item())

# --- proof
assert net.bound.item() != 0.5
