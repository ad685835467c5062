"""A tagger whose loop clears the gradients just before the step. The loss is flat."""
# symptom: silent
# kind: step-order
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(126)
words = torch.randint(20, (16, 6))
loader = DataLoader(TensorDataset(words, words % 4), batch_size=8, shuffle=True)
tagger = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.1), nn.Linear(8, 4))
start = tagger[2].weight.detach().clone()
optimizer = torch.optim.Adam(tagger.parameters(), lr=0.05)


def train_epoch():
    running = 0.0
    for sentence, tags in loader:
        loss = nn.functional.cross_entropy(tagger(sentence).flatten(0, 1), tags.flatten())
        loss.backward()  # FIX: optimizer.zero_grad()
        optimizer.zero_grad(set_to_none=False)  # FIX: loss.backward()
        optimizer.step()  # ALSO
        running += loss.item() * len(sentence)
    return running / len(words)


for epoch in range(3):
    print(epoch, train_epoch())

# --- proof
assert not torch.equal(tagger[2].weight, start)
