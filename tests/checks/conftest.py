"""Fixtures that the tests of several kinds share."""

import textwrap

import pytest
import torch.distributed as dist
from templates import CLASSIFIER_LOOP, PLAIN_SGD, TWO_LAYER_LOOP


@pytest.fixture
def train_two_layers(run):
    def train_(forward="pass", update="optimizer.step()", setup=PLAIN_SGD, steps=12, **options):
        forward, update = (textwrap.indent(code, "    ") for code in (forward, update))
        program = TWO_LAYER_LOOP.format(forward=forward, update=update, setup=setup, steps=steps)
        return run(program, **options)

    return train_


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def train_classifier(run):
    def train_(body, setup="", steps=8, **options):
        body = body.strip().replace("\n", "\n    ")
        return run(CLASSIFIER_LOOP.format(body=body, setup=setup, steps=steps), **options)

    return train_
