"""The picture draws only paths that exist, and only the boxes that say something."""

import random

import pytest
import reports

from graphscope._render import focus
from graphscope._report.finding import Location
from graphscope._report.graph import Call, Graph, Node, Role


def reach(edges, start, avoiding=()):
    found = list(start)
    for each in found:
        found += [b for a, b in edges if a == each and b not in found and b not in avoiding]
    return set(found)


def titled(report):
    """The picture's boxes by their modules, and its arrows between them."""
    tree, picture, *_ = focus.focus(report)
    titles = {box: tree.module(box.pieces[0].item) or "" for box in picture.boxes}
    return titles, [(each.tail, each.head) for each in picture.arrows]


def tangle(seed, size):
    """Modules that run once, and glue whose operations share a few lines."""
    rng, nodes, modules = random.Random(seed), [], {}
    for id_ in range(size):
        parents = tuple(rng.sample(range(max(id_ - 6, 0), id_), min(id_, rng.choice([1, 1, 2]))))
        module = f"m{id_}" if rng.random() < 0.5 else ""
        modules |= {module: "Linear"} if module else {}
        name = "linear" if module else rng.choice(["add", "view", "tanh"])
        call = len(modules) - 1 if module else None
        nodes.append(
            Node(id_, Role.OPERATION, name, parents, None, module, id_, dtype="f", call=call)
        )
    nodes.append(Node(size, Role.OPERATION, "sum", (size - 1, size - 2), is_loss=True))
    places = tuple(Location("train.py", rng.randrange(3), id_) for id_ in range(size))
    return Graph(
        tuple(nodes), places, modules, calls=tuple(Call(m, None, int(m[1:])) for m in modules)
    )


@pytest.mark.parametrize("size", [12, 30, 90])
def test_one_module_leads_to_another_just_as_in_the_graph(size):
    for seed in range(40):
        graph = tangle(seed, size)
        titles, drawn = titled(reports.diagnosis(draw=lambda graph=graph: graph)._report)
        true = [(parent, node.id) for node in graph.nodes for parent in node.parents]
        modules = {box: box.nodes[0].id for box in titles if titles[box] and not box.is_stretch}
        stretches = [box for box in titles if box.is_stretch]
        for box, id_ in modules.items():
            expected = reach(true, [id_]).intersection(modules.values())
            # Only a box that says it is many operations may join paths that do not meet.
            certain, possible = (
                {modules[b] for b in reach(drawn, [box], avoiding) if b in modules}
                for avoiding in (stretches, ())
            )
            assert certain <= expected <= possible, seed
        assert len(titles) <= focus.MAX_BOXES


def test_a_module_that_is_called_twice_does_not_cross_its_callers(run):
    trace = run("""
        left, right, shared, up, down = (nn.Linear(2, 2) for _ in range(5))
        a = up(shared(left(torch.ones(2))))
        b = down(shared(right(torch.ones(2))))
        (a * b).sum().backward()
    """).trace
    titles, arrows = titled(trace._report)
    starts = [box for box in titles if titles[box] == "left"]
    assert {titles[each] for each in reach(arrows, starts)} == {"left", "shared", "up", ""}


def test_a_tied_weight_is_no_way_back(run):
    trace = run("""
        embed, body, head = nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 3)
        head.weight = embed.weight
        head(body(embed(torch.arange(3)))).sum().backward()
    """).trace
    titles, arrows = titled(trace._report)
    named = [(titles[tail], titles[head]) for tail, head in arrows]
    assert named == [("embed", "body"), ("body", "head"), ("head", "")]
    assert ">tied<" in trace.to_dot().source


def test_a_line_is_one_box(run):
    trace = run("""
        first, last = nn.Linear(2, 4), nn.Linear(2, 1)
        h = first(torch.ones(2)).view(2, 2)[0].tanh() + 1
        last(h).sum().backward()
    """).trace
    assert list(titled(trace._report)[0].values()) == ["first", "", "last", ""]
    assert "<B>getitem</B>" in trace.to_dot("full").source


@pytest.mark.parametrize(("smallest", "words"), [(5e-10, "norms 5e-10 to 3.8"), (3.8, "norm 5.37")])
def test_a_folded_box_shows_its_spread(smallest, words):
    rows = (reports.fed("h.0.weight", smallest), reports.fed("h.1.weight", 3.8))
    nodes = (
        *(Node(n, Role.PARAMETER, row.name, module=f"h.{n}") for n, row in enumerate(rows)),
        Node(2, Role.OPERATION, "linear", (0,), module="h.0", call=1),
        Node(3, Role.OPERATION, "linear", (1, 2), module="h.1", call=2),
        *(Node(n, Role.OPERATION, f"op{n}", (n - 1,), where=n - 4) for n in range(4, 9)),
        Node(9, Role.OPERATION, "sum", (8,), is_loss=True),
    )
    calls = (Call("h", None, None), Call("h.0", 0, None), Call("h.1", 0, None))
    graph = Graph(nodes, tuple(map(reports.place, range(5))), calls=calls)
    source = reports.diagnosis(parameters=rows, draw=lambda: graph).to_dot().source
    assert words in source
    assert ("#eef7f0" in source) == (smallest > 1)  # the green of a sound box
