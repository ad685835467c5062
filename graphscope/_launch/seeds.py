"""Giving the runs that are compared the same random numbers."""

from __future__ import annotations

import random
import sys

import torch


def seed(number: int) -> None:
    """Start the global generators of Python, torch and numpy from a known state."""
    random.seed(number)
    torch.manual_seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)
