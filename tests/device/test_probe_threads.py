"""A device has one backward thread, which all training threads share."""

import threading

import torch
from torch import nn

import graphscope

PATIENCE = 60  # seconds, which only a deadlock uses up


def test_the_probe_does_not_wait_for_a_device_that_is_in_another_threads_backward():
    in_backward, probed = threading.Event(), threading.Event()
    waits = []

    def hold_the_device(gradient):
        in_backward.set()
        waits.append(probed.wait(PATIENCE))

    def train(is_second):
        model = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv1d(4, 4, 1))
        x = torch.randn(3, 4, 10).to("fake")
        if is_second:
            in_backward.wait(PATIENCE)
        y = model.to("fake")(x)
        if is_second:
            # The last node is on the CPU, so its hook runs once the probe is over.
            loss = (y - x).square().mean().cpu() * 2
            loss.register_hook(lambda gradient: probed.set())
            loss.backward()
        else:
            y.register_hook(hold_the_device)
            y.sum().backward()

    with graphscope.trace(show=False, probe=True):
        threads = [threading.Thread(target=train, args=[n], daemon=True) for n in (False, True)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(2 * PATIENCE)
    assert waits == [True]
