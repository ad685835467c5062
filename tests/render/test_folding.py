"""Folding tells the truth: the drawn arrows are checked against the recorded graph."""

import random
import re
from xml.etree import ElementTree

import pytest

from graphscope._render import explorer, focus, repeats
from graphscope._report.graph import Role

PARTS = """
    class Residual(nn.Module):
        def __init__(self, cut=False):
            super().__init__()
            self.cut, self.norm, self.fc = cut, nn.LayerNorm(4), nn.Linear(4, 4)
        def forward(self, x):
            h = self.fc(self.norm(x)).tanh()
            return x + (h.detach() if self.cut else h)
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * 2)
"""


def random_stage(draw, name):
    """What `__init__` assigns to `self.<name>`, and the lines of `forward` that use it."""
    count, layer = draw.choice([1, 2, 3, 5, 9]), draw.choice(["nn.Linear(4, 4)", "Residual()"])
    layers, odd = f"nn.ModuleList({layer} for _ in range({count}))", draw.randrange(count)
    loop = f"for i, layer in enumerate(self.{name}):"
    return draw.choice([
        (f"nn.Sequential(*{layers})", [f"x = self.{name}(x)"]),
        (f"nn.Sequential(*(Residual(i == {odd}) for i in range({count})))", [f"x = self.{name}(x)"]),
        (layers, [loop, "    x = layer(x).relu()", f"    kept += [x] * (i == {odd})"]),
        (layers, [loop, "    kept.append(x)", "    x = layer(x)"]),
        (layers, [loop, f"    x = layer(x + kept.pop({draw.choice([0, -1])}) if kept else x)"]),
        (layers, [f"x = torch.stack([layer(x) for layer in self.{name}]).mean(0)"]),
        (layers, ["xs = [x]", loop, "    xs.append(layer(sum(xs[-2:])))", "x = xs[-1]"]),
        (layers, [f"for _ in range({draw.randint(2, 4)}):", f"    {loop}", "        x = layer(x)"]),
        ("nn.GRUCell(4, 4)", ["h = x", f"for _ in range({count}):", f"    h = self.{name}(x, h)", "x = h"]),
        (layer, [f"a, b = self.{name}(x).chunk(2, 1)", "x = Twice.apply(torch.cat([b, a.sin()], 1))"]),
        ("nn.Parameter(torch.ones(4))", [f"x = x * self.{name}"]),
        (layer, ["pass"]),
    ])  # fmt: skip


def random_model(seed):
    draw = random.Random(seed)
    stages = {f"s{n}": random_stage(draw, f"s{n}") for n in range(draw.randint(1, 7))}
    lines = ["class Net(nn.Module):", "    def __init__(self):", "        super().__init__()"]
    lines += [f"        self.{name} = {built}" for name, (built, _) in stages.items()]
    lines += ["        self.stem = nn.Linear(4, 4)", "    def forward(self, x):"]
    body = ["x, kept = self.stem(x), []", *(line for _, used in stages.values() for line in used)]
    lines += [f"        {line}" for line in [*body, "return sum(kept, x)"]]
    lines += ["model = Net()", "optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)"]
    lines += [f"for _ in range({draw.choice([1, 1, 2])}):"]
    lines += ["    model(torch.randn(2, 4)).square().mean().backward()", "optimizer.step()"]
    return "\n".join(lines)


def check_a_run(members, edges):
    """`members` are a box's pieces in order, and `edges` maps each to its neighbours' boxes.

    A neighbour belongs to each member. Only the first and the last may have others, or lack one.
    """
    if len(members) > 3:
        assert len({frozenset(edges.get(each, ())) for each in members[1:-1]}) == 1


@pytest.mark.parametrize("seed", range(40))
def test_the_arrows_of_the_svg_are_the_edges_of_the_graph(run, seed):
    done = run(PARTS, random_model(seed))
    assert done.error is None
    report = done.trace._report
    path, boxes = report.graph.on_gradient_path, focus.focus(report).picture.boxes
    name_of = {node: f"n{at}" for at, box in enumerate(boxes) for node in box.nodes}
    piece_of = {node: piece for box in boxes for piece in box.pieces for node in piece.nodes}
    stretches = {f"n{at}" for at, box in enumerate(boxes) if box.is_stretch}
    assert len(name_of) == sum(len(box.nodes) for box in boxes)
    assert {n for n in report.graph if n.id in path and n.role is Role.OPERATION} <= name_of.keys()

    expected, neighbours = {}, {}
    for user in name_of:
        for operand in filter(name_of.__contains__, user.inputs):
            ends = name_of[operand], name_of[user]
            is_inside = ends[0] == ends[1] and ends[0] in stretches
            if piece_of[operand] is not piece_of[user] and not is_inside:
                expected[ends] = expected.get(ends, False) or {operand.id, user.id} <= path
                if ends[0] != ends[1]:
                    neighbours.setdefault(piece_of[operand], set()).add(("to", ends[1]))
                    neighbours.setdefault(piece_of[user], set()).add(("from", ends[0]))
    arrows = re.findall(r"^\t(n\d+) -> (n\d+) (.*)", done.trace.to_dot().source, re.MULTILINE)
    drawn = {(a, b): "style=" not in look for a, b, look in arrows if "dir=none" not in look}
    assert drawn == expected
    assert len(boxes) <= focus.MAX_BOXES
    for box in boxes:
        modules = [piece.nodes[-1].module for piece in box.pieces]
        if not box.is_stretch and box.run != "loop" and len(set(modules)) == len(modules):
            check_a_run(box.pieces, neighbours)


@pytest.mark.parametrize("seed", range(40, 55))
def test_the_arrows_of_the_page_are_the_edges_of_the_graph(run, seed):
    report = run(PARTS, random_model(seed)).trace._report
    data = explorer.data(report)
    items = data["items"]

    def trail(item):
        return [item, *trail(items[item]["parent"])] if item != "top" else []

    edges = {(f"n{each.id}", f"n{node.id}") for node in report.graph for each in node.inputs}
    links = {(a, b) for tail, head in edges for a in trail(tail) for b in trail(head)}
    for variant in ("folded", "unfolded"):
        drawn, joined = set(), set()
        for level in data["levels"].values():
            level = level.get(variant, level)
            members = [each["members"] for each in level["boxes"]]
            drawn.update(*members)
            for tail, head, *_ in level["edges"]:
                pairs = {(a, b) for a in members[tail] for b in members[head]} & links
                assert pairs
                joined |= pairs
        assert drawn == set(items) - {"top"}
        # Where the calls of its two ends part, each edge is an arrow.
        for tail, head in edges:
            outside = [
                [i for i in trail(a) if i not in trail(b)] for a, b in [(tail, head), (head, tail)]
            ]
            assert (outside[0][-1], outside[1][-1]) in joined or (tail, head) in joined


def chain(count, *more):
    return dict.fromkeys([*((n, n + 1) for n in range(count - 1)), *more])


@pytest.mark.parametrize(
    ("likenesses", "edges", "runs"),
    [
        ("xaaaay", chain(6), [(1, 1, 4)]),
        ("xaay", chain(4), []),
        ("abababy", chain(7), [(0, 2, 3)]),
        ("aaaaaay", chain(7, (1, 6)), [(2, 1, 4)]),
        ("xaaaaaa", chain(7, (0, 4)), [(1, 1, 3), (4, 1, 3)]),
        ("aaaay", chain(5, (0, 4), (1, 4), (2, 4)), [(0, 1, 4)]),
        ("aaaaaa", chain(6, *((n, n + 2) for n in range(4))), [(0, 2, 3)]),
        ("aaaambbbb", chain(9, *((n, 8 - n) for n in range(4))), []),
    ],
    ids=["stack", "pair", "period", "branch", "inlet", "gathered", "dense", "u-net"],
)
def test_only_turns_that_are_wired_alike_make_a_run(likenesses, edges, runs):
    assert repeats.find(likenesses, edges) == runs


def drawing(trace):
    """The arrows of the SVG, between the titles of their boxes."""
    source = trace.to_dot().source
    titles = dict(re.findall(r"^\t(n\d+) \[label=<(?:<[^>]*>)*([^<]*)", source, re.MULTILINE))
    return {(titles[a], titles[b]) for a, b in re.findall(r"^\t(n\d+) -> (n\d+)", source, re.M)}


@pytest.mark.parametrize("widths", [(4, 8, 16, 24, 32), (4, 4, 4, 4, 4)])
def test_a_u_net_shows_each_skip_connection(run, widths):
    trace = run(f"""
        class Up(nn.Linear):
            def forward(self, x, skip):
                return super().forward(x) + skip
        widths, skips = {widths}, []
        model = nn.ModuleDict(dict(
            stem=nn.Linear(1, 4),
            downs=nn.ModuleList(map(nn.Linear, widths, widths[1:])),
            ups=nn.ModuleList(map(Up, widths[::-1], widths[-2::-1])),
        ))
        x = model.stem(torch.ones(1))
        for down in model.downs:
            skips.append(x)
            x = down(x)
        for up in model.ups:
            x = up(x, skips.pop())
        x.sum().backward()
    """).trace
    skips = {("stem", "ups.3"), ("downs.0", "ups.2"), ("downs.1", "ups.1"), ("downs.2", "ups.0")}
    assert skips <= drawing(trace)


def test_a_stack_inside_a_loop_is_one_box(run):
    trace = run("""
        model = nn.Sequential(nn.Linear(2, 4), *(nn.LayerNorm(4) for _ in range(40)))
        for _ in range(4):
            model(torch.ones(2))[0].backward()
        torch.optim.SGD(model.parameters()).step()
    """).trace
    stack = "model.{1..40} ×40"
    assert drawing(trace) == {("model.0", stack), (stack, stack), (stack, "loss")}


def test_a_loop_whose_shapes_grow_is_still_folded(run):
    trace = run("""
        cell, states = nn.Linear(4, 4), [torch.ones(1, 4)]
        for _ in range(200):
            states.append(cell(torch.cat(states)).mean(0, keepdim=True))
        states[-1].sum().backward()
    """).trace
    assert any(head == "cell" for _, head in drawing(trace))
    assert "run ×200" in trace.to_dot().source
    assert len(focus.focus(trace._report).picture.boxes) < 10
    assert len(explorer.data(trace._report)["levels"]["top"]["boxes"]) < 12


def test_many_unlike_layers_are_joined_in_stretches_around_the_finding(run, tmp_path):
    trace = run("""
        model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(1, 81)))
        model[40:](model[:40](torch.ones(1)).detach()).sum().backward()
    """).trace
    words = " ".join(ElementTree.parse(trace.render(tmp_path / "g.svg")).getroot().itertext())
    assert "1 graph-cut" in words
    assert len(focus.focus(trace._report).picture.boxes) <= focus.MAX_BOXES


def test_a_loss_module_is_marked_and_named(run):
    trace = run("""
        model, criterion = nn.Linear(2, 1), nn.MSELoss()
        error = criterion(model(torch.ones(2)), torch.ones(1))
        error.backward()
    """).trace
    (box,) = [line for line in trace.to_dot().body if "peripheries=2" in line]
    assert "<B>criterion</B>" in box
    assert "<B>loss: error</B>" in box
    boxes = explorer.data(trace._report)["levels"]["top"]["boxes"]
    assert [each["banners"] for each in boxes if each["banners"]] == [[["loss: error", "loss"]]]
