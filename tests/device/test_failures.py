"""What a device reports by an assert, after which nothing can be read from it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphscope


@pytest.mark.parametrize("is_squashed", [False, True])
def test_raw_scores_are_read_before_binary_cross_entropy_gets_them(is_squashed):
    layer, x = nn.Linear(4, 1).to("fake"), torch.randn(16, 4).to("fake")
    # The error never leaves the block, so its text cannot be what explains it.
    with graphscope.trace(show=False) as trace, contextlib.suppress(RuntimeError):
        scores = layer(x).sigmoid() if is_squashed else layer(x)
        F.binary_cross_entropy(scores.flatten(), torch.ones(16).to("fake")).backward()
    assert [finding.kind for finding in trace.findings] == ([] if is_squashed else ["loss-input"])
