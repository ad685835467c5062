"""Fine-tunes an image and text encoder whose embedding method was written for inference and
divides by the norm in place."""
# source: https://github.com/modelscope/modelscope/issues/481
# symptom: raises RuntimeError
# kind: inplace-conflict
import torch
import torch.nn.functional as F
from torch import nn


class DualEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleDict({
            "image": nn.Sequential(nn.Flatten(), nn.Linear(16, 6)),
            "text": nn.EmbeddingBag(30, 6),
        })
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def embed(self, modality, batch):
        vectors = self.towers[modality](batch)
        vectors /= vectors.norm(dim=-1, keepdim=True)  # FIX: vectors = vectors / vectors.norm(dim=-1, keepdim=True)
        return vectors

    def forward(self, images, captions):
        similarity = self.embed("image", images) @ self.embed("text", captions).T
        return self.log_scale.exp() * similarity


torch.manual_seed(106)
model = DualEncoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
pairing = torch.arange(5)

for _ in range(3):
    logits = model(torch.rand(5, 4, 4), torch.randint(30, (5, 7)))
    loss = (F.cross_entropy(logits, pairing) + F.cross_entropy(logits.T, pairing)) / 2
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
