"""The picture draws only paths that exist, and only the boxes that say something."""

import random

import pytest
import reports

from graphscope._render import folding
from graphscope._report.finding import Location
from graphscope._report.graph import Graph, Node, Role


def reach(edges, start, avoiding=()):
    found = list(start)
    for each in found:
        found += [b for a, b in edges if a == each and b not in found and b not in avoiding]
    return set(found)


def titled(trace):
    picture = folding.focus(trace._report)
    return picture, [(a.title, b.title) for a, b in picture.edges(trace._report.graph)]


def tangle(seed, size):
    """Modules that run once, and glue whose operations share a few lines."""
    rng, nodes, modules = random.Random(seed), [], {}
    for id_ in range(size):
        parents = tuple(rng.sample(range(max(id_ - 6, 0), id_), min(id_, rng.choice([1, 1, 2]))))
        module = f"m{id_}" if rng.random() < 0.5 else ""
        modules |= {module: "Linear"} if module else {}
        name = "linear" if module else rng.choice(["add", "view", "tanh"])
        nodes.append(Node(id_, Role.OPERATION, name, parents, None, module, id_))
    nodes.append(Node(size, Role.OPERATION, "sum", (size - 1, size - 2), is_loss=True))
    places = tuple(Location("train.py", rng.randrange(3), id_) for id_ in range(size))
    return Graph(tuple(nodes), places, modules)


@pytest.mark.parametrize("size", [12, 30, 90])
def test_one_module_leads_to_another_just_as_in_the_graph(size):
    for seed in range(40):
        graph = tangle(seed, size)
        picture = folding.focus(reports.diagnosis(draw=lambda graph=graph: graph)._report)
        drawn = list(picture.edges(graph))
        true = [(parent, node.id) for node in graph.nodes for parent in node.parents]
        modules = {box: box.nodes[0].id for box in picture.boxes if box.title}
        for box, id_ in modules.items():
            expected = reach(true, [id_]).intersection(modules.values())
            assert {modules[b] for b in reach(drawn, [box]) if b in modules} == expected, seed
        assert len(picture.boxes) <= folding.MAX_BOXES


def test_a_module_that_is_called_twice_does_not_cross_its_callers(run):
    trace = run("""
        left, right, shared, up, down = (nn.Linear(2, 2) for _ in range(5))
        a = up(shared(left(torch.ones(2))))
        b = down(shared(right(torch.ones(2))))
        (a * b).sum().backward()
    """).trace
    picture, _ = titled(trace)
    edges, box = picture.edges(trace._report.graph), {b.title: b for b in picture.boxes}
    assert {each.title for each in reach(edges, [box["left"]])} == {"left", "shared", "up", ""}


def test_a_tied_weight_is_no_way_back(run):
    trace = run("""
        embed, body, head = nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 3)
        head.weight = embed.weight
        head(body(embed(torch.arange(3)))).sum().backward()
    """).trace
    assert titled(trace)[1] == [("embed", "body"), ("body", "head"), ("head", "")]
    assert ">tied<" in trace.to_dot().source


@pytest.mark.parametrize(("middle", "is_drawn"), [("h + 1", False), ("h.tanh()", True)])
def test_plumbing_folds_away(run, middle, is_drawn):
    trace = run(f"""
        first, drop, last = nn.Linear(2, 4), nn.Dropout(), nn.Linear(2, 1)
        h = first(torch.ones(2)).view(2, 2)
        h = drop(h[0])
        h = {middle}
        last(h).sum().backward()
    """).trace
    picture, edges = titled(trace)
    assert (len(picture.boxes), ("first", "last") in edges) == (3 + is_drawn, not is_drawn)
    assert "dotted" not in trace.to_dot().source
    assert "getitem" in trace.to_dot("full").source


@pytest.mark.parametrize(("smallest", "words"), [(5e-10, "norms 5e-10 to 3.8"), (3.8, "norm 5.37")])
def test_a_folded_box_shows_its_spread(smallest, words):
    rows = (reports.fed("h.0.weight", smallest), reports.fed("h.1.weight", 3.8))
    nodes = (
        *(Node(n, Role.PARAMETER, row.name, module=f"h.{n}") for n, row in enumerate(rows)),
        Node(2, Role.OPERATION, "linear", (0,), module="h.0"),
        Node(3, Role.OPERATION, "linear", (1, 2), module="h.1"),
        Node(4, Role.OPERATION, "sum", (3,), is_loss=True),
    )
    graph = Graph(nodes, (), {"h": "ModuleList", "h.0": "Linear", "h.1": "Linear"})
    source = reports.diagnosis(parameters=rows, draw=lambda: graph).to_dot().source
    assert words in source
    assert ("#eef7f0" in source) == (smallest > 1)  # the green of a sound box
