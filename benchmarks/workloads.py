"""What is measured. Each workload returns its parameters and a function that gives a loss."""

import torch
from torch import nn

DEVICE = torch.device("cpu")


def build(name):
    """Build a workload on `DEVICE`. The default device is a mode, so it is not left on."""
    with DEVICE:
        return globals()[name]()


def wait_for_device():
    torch.get_device_module(DEVICE).synchronize()


def tiny_operations(count=1000):
    weight, data = nn.Parameter(torch.rand(4)), torch.rand(4)

    def loss():
        x = data
        for _ in range(count // 4):
            x = torch.tanh(x * weight + data) * 0.9
        return x.sum()

    return [weight], loss


def gru():
    cell, inputs = nn.GRUCell(32, 64), torch.randn(200, 8, 32)

    def loss():
        state = inputs.new_zeros(8, 64)
        for x in inputs:
            state = cell(x, state)
        return state.square().mean()

    return list(cell.parameters()), loss


def mlp():
    model = nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )

    def loss():
        x = torch.randn(32, 32, device=DEVICE)
        return (model(x) - x[:, :1]).square().mean()

    return list(model.parameters()), loss


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, tokens = nn.TransformerEncoder(layer, 4), torch.randn(8, 128, 256)
    return list(model.parameters()), lambda: (model(tokens) - tokens).square().mean()


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x):
        return torch.relu(self.body(x) + x)


def resnet():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        *(Residual(32) for _ in range(4)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )
    images, labels = torch.randn(16, 3, 32, 32), torch.randint(10, (16,))
    return list(model.parameters()), lambda: nn.functional.cross_entropy(model(images), labels)


def gpt2(layers=4, width=32, tokens=(4, 16)):
    import transformers

    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": 256}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).train(), torch.randint(256, tokens)
    return list(model.parameters()), lambda: model(ids, labels=ids).loss


def distilgpt2():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    ids = torch.randint(50_000, (2, 64))
    return list(model.parameters()), lambda: model(ids, labels=ids).loss


def filled_data(count=20_000):
    weight = nn.Parameter(torch.rand(count))

    def loss():
        data = torch.zeros(count, device="cpu")
        for index in range(count):
            data[index] = index
        return (weight * data.to(DEVICE)).mean()

    return [weight], loss


def large_logits():
    model = nn.Sequential(nn.Embedding(50_000, 32), nn.Linear(32, 50_000))
    ids = torch.randint(50_000, (8, 257))
    targets = ids[:, 1:].flatten()
    return list(model.parameters()), lambda: nn.functional.cross_entropy(
        model(ids[:, :-1]).flatten(0, 1), targets
    )


def many_parameters(count):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count // 2))
    data = torch.rand(2)
    return list(layers.parameters()), lambda: torch.stack([f(data) for f in layers]).square().mean()


def train(workload, steps, optimizer_class=torch.optim.SGD):
    parameters, loss = workload
    optimizer = optimizer_class(parameters, lr=1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
