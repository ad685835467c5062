"""A sequence-to-sequence model with one optimizer for each half steps the encoder's twice."""
# symptom: silent
# kind: step-order
import torch
from torch import nn

torch.manual_seed(127)
encoder = nn.GRU(3, 8, batch_first=True)
decoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 12))
encoder_opt = torch.optim.SGD(encoder.parameters(), lr=0.1)
decoder_opt = torch.optim.SGD(decoder.parameters(), lr=0.1)  # ALSO
first = decoder[0].weight.detach().clone()


def train_pair(source, target):
    encoder_opt.zero_grad()
    decoder_opt.zero_grad()  # ALSO
    _, summary = encoder(source)
    loss = nn.functional.mse_loss(decoder(summary[0]).view_as(target), target)
    loss.backward()  # ALSO
    encoder_opt.step()
    encoder_opt.step()  # FIX: decoder_opt.step()
    return loss.item()


for it in range(5):
    source = torch.randn(6, 4, 3)
    print(it, train_pair(source, source.flip(1)))

# --- proof
assert not torch.equal(decoder[0].weight, first)
