"""Mixed-precision training clips each gradient to [-1, 1] while it is still multiplied by the loss scale."""
# symptom: silent
# kind: step-order
import torch
from torch import nn


class Engine:
    def __init__(self, net):
        self.net = net
        self.opt = torch.optim.SGD(net.parameters(), lr=0.1)
        self.scaler = torch.amp.GradScaler("cpu")

    def update(self, x, y):
        self.opt.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(self.net(x), y)
        self.scaler.scale(loss).backward()
        nn.utils.clip_grad_value_(self.net.parameters(), 1.0)  # FIX: self.scaler.unscale_(self.opt); nn.utils.clip_grad_value_(self.net.parameters(), 1.0)
        self.scaler.step(self.opt)
        self.scaler.update()
        return loss.item()


torch.manual_seed(129)
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
origin = net[2].weight.detach().clone()
engine = Engine(net)
for step in range(4):
    x = torch.randn(16, 8)
    print(step, engine.update(x, x[:, :4].argmax(1)), engine.scaler.get_scale())

# --- proof
assert (net[2].weight - origin).abs().max() > 1e-3
