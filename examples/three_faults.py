"""A small transformer with three faults. It writes page.html, in which to explore them."""

import torch
import torch.nn.functional as F
from torch import nn

import graphscope


class Tagger(nn.Module):
    def __init__(self, words=50, width=32):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 6)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 5)

    def forward(self, ids):
        tokens = self.embed(ids).detach()
        logits = self.head(self.encoder(tokens))
        return logits.softmax(-1)


torch.manual_seed(0)
model = Tagger()
optimizer = torch.optim.AdamW(model.parameters())

with graphscope.trace(values=True) as t:
    for ids in torch.randint(50, (8, 4, 16)):
        loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

t.render("page.html")
