"""Non-negative matrix factorisation: the projection after each step writes to a leaf with grad mode on."""
# symptom: raises RuntimeError
# kind: inplace-conflict
import torch

torch.manual_seed(114)
counts = torch.rand(12, 3) @ torch.rand(3, 9)
topics = torch.rand(3, 9, requires_grad=True)
shares = torch.rand(12, 3, requires_grad=True)
opt = torch.optim.Adam([topics, shares], lr=0.05)


def project():
    with torch.no_grad():
        topics.clamp_(min=1e-4)
        topics.div_(topics.sum(1, keepdim=True))
    shares.clamp_(min=1e-4)  # FIX: shares.data.clamp_(min=1e-4)


curve = []
for sweep in range(6):
    opt.zero_grad()
    rebuilt = shares @ topics
    divergence = (rebuilt - counts * rebuilt.log()).mean()
    divergence.backward()
    opt.step()
    project()
    curve.append(float(divergence.detach()))

print(curve, topics.detach().argmax(1))
