"""A preview helper turns the reconstruction into 0..255 pixels before backward, through a numpy view."""
# symptom: silent
# kind: hidden-write
import numpy as np
import torch
from torch import nn

torch.manual_seed(116)
auto = nn.Sequential(nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 16), nn.Sigmoid())
opt = torch.optim.Adam(auto.parameters(), lr=0.01)
gallery = []


def to_pixels(images):
    array = images.detach().cpu().numpy()  # ALSO
    array *= 255  # FIX: array = array * 255
    return array.astype(np.uint8).reshape(-1, 4, 4)


for step in range(4):
    batch = torch.rand(8, 16)
    rebuilt = auto(batch)  # ALSO
    loss = (rebuilt - batch).square().mean()
    psnr = -10 * np.log10(loss.item())
    if step % 2 == 0:
        gallery.append(to_pixels(rebuilt)[0])
    opt.zero_grad()
    loss.backward()
    size = nn.utils.clip_grad_norm_(auto.parameters(), 1.0).item()
    opt.step()
    print(step, psnr, size)

# --- proof
_out = auto(batch)
_before = _out.detach().clone()
to_pixels(_out)
assert torch.equal(_out, _before)
