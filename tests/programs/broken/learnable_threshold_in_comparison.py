"""A spectral noise gate whose per-band thresholds are meant to be learnt. They stay where they started."""
# symptom: silent
# kind: graph-cut
import torch
from torch import nn


class NoiseGate(nn.Module):
    def __init__(self, bands):
        super().__init__()
        self.threshold = nn.Parameter(torch.full((bands,), 0.8))
        self.gain = nn.Parameter(torch.ones(bands))
        self.open_share = 0.0

    def forward(self, spectrum):
        level = spectrum.abs()
        gate = (level > self.threshold).float()  # FIX: gate = torch.sigmoid(8 * (level - self.threshold))
        self.open_share = gate.mean().item()
        return spectrum * gate * self.gain


torch.manual_seed(104)
net = NoiseGate(12)
sgd = torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.8)
for batch in range(5):
    clean = torch.randn(32, 12) * (torch.rand(32, 12) > 0.6)
    restored = net(clean + 0.2 * torch.randn_like(clean))
    loss = (restored - clean).pow(2).mean()
    sgd.zero_grad()
    loss.backward()
    sgd.step()
    close = ((restored - clean).abs() < 0.1).float().mean()
    print(f"loss {loss:.4f} open {net.open_share:.2f} close {close:.2f}")

# --- proof
assert net.threshold.grad is not None
