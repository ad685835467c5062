"""A slogan generator is trained to please a frozen scorer.
The word head never improves."""
# symptom: silent
# kind: graph-cut
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(103)
VOCAB, LENGTH = 11, 5
trunk = nn.Sequential(nn.Linear(4, 16), nn.ELU())
word_head = nn.Linear(16, LENGTH * VOCAB)
length_head = nn.Linear(16, LENGTH)
embedding = nn.Embedding(VOCAB, 6).requires_grad_(False)
scorer = nn.Linear(6, 1).requires_grad_(False)
opt = torch.optim.Adam(nn.ModuleList([trunk, word_head, length_head]).parameters(), 0.01)


def embed(word_logits):
    return embedding(word_logits.argmax(-1))  # FIX: return word_logits.softmax(-1) @ embedding.weight


for step in range(4):
    hidden = trunk(torch.randn(8, 4))
    words = word_head(hidden).view(8, LENGTH, VOCAB)
    keep = length_head(hidden).softmax(-1)
    sentence = (embed(words) * keep[..., None]).sum(1)
    loss = F.softplus(-scorer(sentence)).mean() + 0.01 * (keep * keep.log()).sum(-1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, round(loss.item(), 4), "sample:", words[0].argmax(-1).tolist())

# --- proof
assert word_head.weight.grad is not None
