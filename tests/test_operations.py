"""The table of operations, against torch's own names and documentation."""

import re
from collections import Counter

import pytest
import torch

from graphscope._facts import operations
from graphscope._record.intercept.operators import operator_for

SPELLINGS = [name for row in operations.ROWS for name in re.split("[ =]", row)]
HOMES = (torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg, torch._C._sparse)


def functions():
    found = (getattr(home, name, None) for home in HOMES for name in dir(home))
    return [each for each in found if callable(each) and not isinstance(each, type)]


def test_no_operation_stands_in_two_rows():
    assert [name for name, rows in Counter(SPELLINGS).items() if rows > 1] == []


def test_every_name_is_one_of_torchs():
    offered = {name.strip("_") for home in HOMES for name in dir(home)}
    offered |= {getattr(function, "__name__", "").strip("_") for function in functions()}
    # Not every supported release has `linear_cross_entropy`, and the others are in `nn.utils.rnn`.
    elsewhere = {"linear_cross_entropy", "pack_padded_sequence", "pad_packed_sequence"}
    assert set(SPELLINGS) - offered - elsewhere == set()


def test_what_torch_calls_an_alias_of_a_row_has_that_rows_name():
    pairs = {
        (operator_for(function).name, operations.canonical("linalg_" * bool(alias[1]) + alias[2]))
        for function in functions()
        for alias in [
            re.search(r"Alias for :\w+:`~?[\w.]*?(linalg\.)?(\w+)`", str(function.__doc__))
        ]
        if alias
    }
    known = {pair for pair in pairs if {each.strip("_") for each in pair} & set(SPELLINGS)}
    assert len(known) > 25
    assert [pair for pair in known if pair[0] != pair[1]] == []


@pytest.mark.parametrize(
    ("function", "trait"),
    [
        (torch.special.expit, operations.GIVES_PROBABILITIES),
        (torch.Tensor.clip_, operations.GATES),
        (torch.Tensor.subtract_, operations.SUMS),
        (torch.row_stack, operations.LINEAR),
    ],
)
def test_an_alias_and_an_in_place_twin_have_the_traits_of_their_row(function, trait):
    assert operator_for(function).name in trait
