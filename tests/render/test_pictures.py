"""The picture, in each view and format."""

import re
import shutil
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import graphscope
from graphscope._facts.graph import walk
from graphscope._render import layout

CUT = """
    first, last = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.1)
    last(first(torch.ones(3, 2)).exp().detach()).sum().backward()
"""
TRANSFORMER = """
    class Block(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index, self.norm = index, nn.LayerNorm(8)
            self.attn = nn.MultiheadAttention(8, 2)
            self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        def forward(self, x):
            h = self.norm(x)
            mixed = self.attn(h, h, h)[0]
            if {}:
                mixed = mixed.detach()
            x = x + mixed
            return x + self.mlp(x)
    model = nn.ModuleDict(dict(embed=nn.Embedding(9, 8), layers=nn.Sequential(*map(Block, range(48)))))
    loss = model.layers(model.embed(torch.arange(5))).square().mean()
    loss.backward()
"""
RNN = """
    cell, head, state = nn.GRUCell(2, 4), nn.Linear(4, 1), torch.zeros(4)
    for x in torch.randn(1000, 2):
        state = cell(x, state)
        state = state * 0.9
    loss = head(state.data).sum()
    loss.backward()
"""
NASTY = r"""<b>&amp; "q" 'a' \N \\ [red]x[/red] ] $1$ 重み"""


def texts(svg):
    return [each.text for each in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def boxes(dot):
    return len(re.findall(r"^\t\w+ \[label=", dot.source, re.MULTILINE))


def test_a_cut_is_a_dashed_edge_with_its_line(run, tmp_path):
    trace = run(CUT).trace
    (edge,) = [line for line in trace.to_dot().body if "cut by .detach()" in line]
    assert "->" in edge
    assert "style=dashed" in edge
    assert "train.py:4" in edge
    words = texts(trace.render(tmp_path / "graph.svg"))
    assert {"1 graph-cut", "2 parameters: NO GRADIENT", "first", "input [3, 2]"} <= set(words)


def test_a_conflict_marks_the_save_and_the_write(run):
    source = (
        run("y = nn.Linear(2, 2)(torch.ones(2)).exp()\ny += 1\ny.sum().backward()")
        .trace.to_dot()
        .source
    )
    assert "saved at version 0" in source
    assert "overwrites it: now version 1" in source


def test_a_model_under_no_grad_is_cut_once(run):
    frozen = "with torch.no_grad():\n    h = model.layers(torch.ones(5, 8))"
    program = TRANSFORMER.format("False").partition("    loss =")[0]
    dot = run(program, frozen, "(h * model.embed.weight[0]).sum().backward()").trace.to_dot()
    assert (dot.source.count("cut by no_grad"), boxes(dot) < 10) == (1, True)


@pytest.mark.parametrize(
    ("forward", "is_loop"),
    [
        ("h = c(b(a(h).relu()).relu()).tanh()", False),
        ("for _ in range(3): h = c(b(a(h).relu()).relu()).tanh()", True),
    ],
)
def test_only_a_loop_is_drawn_as_one(run, forward, is_loop):
    layers = "a, b, c, h = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)"
    source = run(layers, forward, "h.sum().backward()").trace.to_dot().source
    assert ("constraint=false" in source, "run ×" in source) == (is_loop, is_loop)


def test_parallel_branches_meet_in_one_box(run):
    layers = "a, b, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)"
    source = run(layers, "(a(x).tanh() * b(x).tanh()).sum().backward()").trace.to_dot().source
    assert source.count("tanh") == 1


@pytest.mark.parametrize(
    ("program", "folded"),
    [
        (TRANSFORMER.format("self.index == 20"), ["layers.{0..19} ×20", "layers.{21..47} ×27"]),
        (TRANSFORMER.format("True"), ["layers.{0..47}.attn ×48"]),
        (
            TRANSFORMER.format("self.index % 2"),
            ["layers.{0,2,...,46} ×24", "layers.{1,3,...,47}.attn ×24"],
        ),
        (RNN, ["run ×1,000"]),
    ],
    ids=["one layer", "every layer", "every other layer", "loop"],
)
def test_large_graphs_fold_to_forty_boxes(run, tmp_path, program, folded):
    trace = run(program).trace
    assert boxes(trace.to_dot()) <= 40
    words = " ".join(texts(trace.render(tmp_path / "graph.svg")))
    assert all(phrase in words for phrase in [*folded, "1 graph-cut"])


def test_the_full_view_shows_every_operation_and_what_it_saved(run):
    source = run(CUT).trace.to_dot("full").source
    assert all(f"<B>{name}</B>" in source for name in ("linear", "exp", "first.weight"))
    assert "saves its input [3, 2&#93;, 24 B" in source


def test_past_its_size_the_full_view_folds_and_says_so(run):
    dot = run(RNN).trace.to_dot("full")
    assert "The full view shows up to 600 operations" in dot.source
    assert boxes(dot) < 40


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("svg", b"<?xml"),
        ("png", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
        ("html", b"<!doctype"),
    ],
)
def test_each_format(run, tmp_path, suffix, start):
    path = tmp_path / f"graph.{suffix}"
    assert run(CUT).trace.render(str(path)) == path
    assert path.read_bytes().startswith(start)


def test_bad_requests_are_named(run, tmp_path):
    trace = run(CUT).trace
    with pytest.raises(ValueError, match="suffix must be one of"):
        trace.render(tmp_path / "graph.jpg")
    with pytest.raises(ValueError, match="'focus' or 'full'"):
        trace.to_dot("all")
    with pytest.raises(FileNotFoundError, match=r"missing/graph\.dot"):
        trace.render(tmp_path / "missing" / "graph.dot")


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_the_bundled_graphviz_comes_first_and_the_systems_second(tmp_path, monkeypatch):
    dot = tmp_path / "dot"
    dot.write_text("#!/bin/sh\necho theirs\n")
    dot.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda name: str(dot))
    assert b"<svg" in layout.run("digraph { a }", "svg")
    monkeypatch.setattr(layout, "_BUNDLED", "raise SystemExit('no libX11')")
    assert layout.run("digraph { a }", "svg") == b"theirs\n"


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        ("raise SystemExit('no libX11')", "apt install graphviz"),
        ("while True: pass", "did not finish"),
    ],
)
@pytest.mark.slow
def test_with_no_layout_the_source_is_written(run, tmp_path, monkeypatch, capsys, program, advice):
    monkeypatch.setattr(layout, "_commands", lambda form: [[sys.executable, "-c", program]])
    monkeypatch.setattr(layout, "SECONDS", 3)
    assert run(CUT).trace.render(tmp_path / "graph.svg") == tmp_path / "graph.dot"
    assert advice in capsys.readouterr().err


def test_the_users_text_stays_text_everywhere(run, tmp_path):
    class Text(HTMLParser):
        content = ""

        def handle_data(self, data):
            self.content += data

    trace = run(f"""
        model = nn.ModuleDict({{{NASTY!r}: nn.Linear(2, 2), "out": nn.Linear(2, 1)}})
        first, last = model.values()
        last(first(torch.ones(2)).data).backward()  # <i>\\L \x1b[0m
    """).trace
    assert NASTY in str(trace)
    assert NASTY in str(trace.parameters)
    assert "\x1b" not in str(trace)
    for view in ("focus", "full"):
        words = " ".join(texts(trace.render(tmp_path / "graph.svg", view)))
        assert NASTY in words.replace("\xa0", " ")
    page = trace.render(tmp_path / "graph.html").read_text(encoding="utf-8")
    for html in (
        page,
        trace._repr_html_(),
        trace.parameters._repr_html_(),
        trace.why("*")._repr_html_(),
    ):
        parser = Text()
        parser.feed(html)
        assert NASTY in parser.content


def test_pictures_show_in_a_notebook_with_no_dot(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = run(CUT)
    for dot in (result.trace.to_dot(), graphscope.make_dot(result.names["last"].weight * 2)):
        assert "<svg" in dot._repr_mimebundle_()["image/svg+xml"]


def test_a_wide_picture_scrolls_in_a_notebook(run):
    heads = "heads = nn.ModuleDict({name: nn.Linear(2, 1) for name in 'abcdefghijkl'})"
    html = run(heads, "torch.cat([h(torch.ones(2)) for h in heads.values()]).sum().backward()")
    width = re.search(r'overflow-x:auto"><img [^>]*min-width:(\d+)px', html.trace._repr_html_())
    assert int(width[1]) > 2000


def arrows(trace, style="(?!.*(?:dashed|dotted|dir=none))"):
    """Between the boxes' titles. Only the solid ones, unless `style` says otherwise."""
    source = trace.to_dot().source
    titles = dict(re.findall(r"^\t(\w+) \[label=<(?:<[^>]*>)*([^<]*)", source, re.MULTILINE))
    return titles, re.findall(rf"^\t(\w+) -> (\w+){style}", source, re.MULTILINE)


@pytest.mark.parametrize("fakes", ["make().detach()", "torch.no_grad()(make)()"])
def test_no_solid_path_leads_from_a_generator_to_the_critics_loss(run, fakes):
    trace = run(f"""
        generator, critic = nn.Linear(4, 2), nn.Linear(2, 1)
        opt_g, opt_d = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
        make = lambda: generator(torch.randn(8, 4))
        score = lambda x: critic(x).sigmoid().mean()
        for _ in range(3):
            opt_d.zero_grad()
            d_loss = score({fakes}) - score(torch.randn(8, 2))
            d_loss.backward()
            opt_d.step()
            g_loss = -score(make())
            g_loss.backward()
            opt_g.step()
            opt_g.zero_grad()
    """).trace
    titles, solid = arrows(trace)

    def losses_of(module):
        starts = (box for box, title in titles.items() if title == module)
        reached = walk(starts, lambda box: [head for tail, head in solid if tail == box])
        return {titles[box] for box in reached if "loss" in titles[box]}

    assert losses_of("generator") == {"loss: g_loss"}
    assert losses_of("critic") == {"loss: g_loss", "loss: d_loss"}


def test_a_layer_has_only_its_own_inputs_and_cites_its_call(run):
    trace = run("""
        class Block(nn.Linear):
            def forward(self, x):
                return (x + super().forward(x)).relu()
        stem, stage, prior = nn.BatchNorm1d(8), nn.Sequential(Block(8, 8), Block(8, 8)), nn.Linear(8, 8)
        head = nn.Linear(8, 1)
        h = stage(stem(torch.randn(4, 8)))
        head(h + prior(h)).sum().backward()
    """).trace
    titles, edges = arrows(trace, "")
    inputs = {name: [titles[a] for a, b in edges if titles[b] == name] for name in titles.values()}
    assert (inputs["head"], sorted(inputs["add"])) == (["add"], ["prior", "stage"])
    assert inputs["stem"] == ["input [4, 8&#93;"]  # and not its running statistics
    (box,) = [line for line in trace.to_dot().body if "<B>stage</B>" in line]
    assert set(re.findall(r"train.py:(\d+)", box)) == {"7"}


def test_an_old_gradient_is_not_drawn_as_current(run):
    trace = run("""
        body, head = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
        for step in range(6):
            body.requires_grad_(step < 3)
            optimizer.zero_grad()
            head(body(torch.randn(4, 2))).square().mean().backward()
            optimizer.step()
    """).trace
    boxes = {n: line for n in ("body", "head") for line in trace.to_dot().body if f">{n}<" in line}
    assert [name for name, box in boxes.items() if "norm" in box or "#eef7f0" in box] == ["head"]


def test_a_forward_pass_shows_no_earlier_gradient(run):
    before = "model = nn.Linear(1, 1)\nmodel(torch.ones(1)).backward()"
    source = run("out = model(torch.ones(1)).tanh()", before=before).trace.to_dot("full").source
    assert ("tanh" in source, "gradient, norm" in source) == (True, False)


def test_building_a_model_is_not_drawn(run):
    trace = run("""
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        model(torch.randn(4, 5, 8)).square().mean().backward()
    """).trace
    assert not re.search("unnamed|deepcopy|style=dotted", trace.to_dot().source)


GATED = """
    class Block(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            gate = {}
            return x + h * gate.sigmoid()
    model = nn.Sequential(nn.Linear(4, 4), *(Block(4, 4) for _ in range(4)), nn.Linear(4, 1))
    out = model(torch.randn(3, 4))
    {}.sum().backward()
"""


@pytest.mark.parametrize(
    ("gate", "loss", "line"), [("h.detach()", "out", 5), ("h", "(out * out.detach())", 9)]
)
def test_a_cut_that_no_arrow_shows_is_named_in_its_box(run, tmp_path, gate, loss, line):
    trace = run(GATED.format(gate, loss)).trace
    assert trace.findings == ()
    (shown,) = [each for each in texts(trace.render(tmp_path / "g.svg")) if "cut inside" in each]
    assert shown == f"cut inside: .detach() at train.py:{line}"
    assert ("cut inside" in trace.render(tmp_path / "g.html").read_text("utf-8")) == (line == 5)


@pytest.mark.parametrize("gate", ["h", "h; self.logged = h.detach()", "torch.ones(4).detach()"])
def test_a_cut_that_stops_no_gradient_is_not_named(run, gate):
    assert "cut inside" not in run(GATED.format(gate, "out")).trace.to_dot().source


def test_a_cut_with_a_dashed_arrow_is_not_named_again(run):
    assert "cut inside" not in run(CUT).trace.to_dot().source
