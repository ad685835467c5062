"""make_dot draws what torchviz draws, and what it leaves out."""

import re

import pytest
import torch
from torch import nn

import graphscope
from graphscope._render import layout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def drawing(dot):
    """The labels and the number of edges, without the addresses that name the nodes."""
    labels = {
        (name, rest)
        for name, rest in re.findall(r"\t(\d+) (\[label=.*?\])\n", dot.source, re.DOTALL)
    }
    return sorted(rest for _, rest in labels), dot.source.count("->")


@pytest.mark.parametrize(
    "options", [{}, {"show_attrs": True, "max_attr_chars": 9}, {"show_saved": True}]
)
def test_a_healthy_graph_is_torchvizs_own(options):
    import torchviz

    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    output = model(torch.ones(4, 2))
    arguments = ((output[0], output.sum()), dict(model.named_parameters()))
    assert drawing(graphscope.make_dot(*arguments, **options)) == drawing(
        torchviz.make_dot(*arguments, **options)
    )


def test_unreached_parameters_and_with_a_trace_their_lines(run):
    result = run("""
        model = nn.ModuleDict({"<a>\\\\N": nn.Linear(2, 2), "b": nn.Linear(2, 1)})
        hidden = model["<a>\\\\N"](torch.ones(2)).detach()
        loss = model["b"](hidden).sum()
    """)
    arguments = (result.names["loss"], dict(result.names["model"].named_parameters()))
    assert graphscope.make_dot(*arguments).source.count("not reached by the loss") == 2
    source = graphscope.make_dot(*arguments, trace=result.trace).source
    assert source.count("cut by .detach()\ntrain.py:3") == 2
    assert "SumBackward0\ntrain.py:4" in source
    assert b"&lt;a&gt;\\N.weight" in layout.run(source, "svg")


def test_an_overwritten_tensor_where_torchviz_would_raise(run):
    result = run("y = torch.ones(3, requires_grad=True).exp()\ny += 1")
    source = graphscope.make_dot(
        result.names["y"], show_saved=True, show_attrs=True, trace=result.trace
    ).source
    assert "overwritten: (3,)\nsaved at version 0, now 1\nwritten at train.py:3" in source


def test_a_graph_that_is_too_deep_or_already_freed():
    w = y = torch.ones(2, requires_grad=True)
    for _ in range(3000):
        y = y.sin()
    y.sum().backward()
    source = graphscope.make_dot(y, {"w": w}, show_saved=True).source
    assert re.search(r"\.\.\. 2,\d+ more operations", source)
    assert 'label="w\n' in source


def test_what_cannot_be_drawn():
    with pytest.raises(TypeError, match="a tensor or a tuple"):
        graphscope.make_dot(1.5)
    with pytest.raises(TypeError, match="trace= takes"):
        graphscope.make_dot(torch.ones(1), trace="t")
