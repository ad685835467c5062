"""Where an edit goes, and where none is offered. The hints are made by hand: no torch runs."""

import ast
import textwrap

import pytest

from graphscope._fix.edits import editor, suggest
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import files


@pytest.fixture
def place(tmp_path):
    """Write a program, and find an expression in it by its text."""

    def place_(program, text):
        path = tmp_path / "train.py"
        path.write_text(textwrap.dedent(program).lstrip("\n"), encoding="utf-8")
        source = files.read(str(path))
        nodes = (n for n in ast.walk(source.tree) if isinstance(n, ast.expr | ast.AugAssign))
        return source.place(next(n for n in nodes if ast.unparse(n) == text))

    return place_


def results(hint):
    text = files.read(hint.place.file).text
    return [editor.apply(text, patch) for patch in suggest.patches(hint)]


@pytest.mark.parametrize(
    ("program", "cut", "offered"),
    [
        ("y = x + (q - x).detach()", "(q - x).detach()", False),
        ("y = q - x.data + x", "x.data", False),
        ("y = x + keep * (q - x).detach()", "(q - x).detach()", False),
        ("gap = q - x\ny = x + gap.detach()", "gap.detach()", False),
        ("gap = (q - x).detach()\nx += gap", "(q - x).detach()", False),
        ("y = p / p.detach()", "p.detach()", False),
        ("y = x + f(x).detach()", "f(x).detach()", True),
        ("y = x - q.detach()", "q.detach()", True),
        ("x = x.detach()\ny = 1 - x + f(x)", "x.detach()", True),
        ("z = h.detach()\nif i == 500:\n    show(z.cpu().numpy())", "h.detach()", False),
        ("z = h.detach()\nif i == 500:\n    plt.plot(z)", "h.detach()", False),
        ("z = h.detach()\nif i == 500:\n    plt.plot(z.tolist())", "h.detach()", True),
        ("z = float(  # a number\n    h\n)", "float(h)", False),
    ],
)
def test_a_cut_that_is_needed_is_left_alone(place, program, cut, offered):
    assert bool(results(FixHint(Mistake.EXPLICIT_CUT, place(program, cut), (None,)))) is offered


@pytest.mark.parametrize(("last", "offered"), [("mean.backward()", False), ("print(mean)", True)])
def test_a_total_that_is_trained_on_keeps_its_graph(place, last, offered):
    program = f"for x in data:\n    total += loss\nmean = total / 9\n{last}"
    assert (
        bool(results(FixHint(Mistake.SUMMED_WITH_GRAPH, place(program, "total += loss"))))
        is offered
    )


@pytest.mark.parametrize(
    ("statement", "write", "expected"),
    [
        ("w = eye(4); w.mul_(2).add_(1)", "w.mul_(2)", ["w = eye(4); w = w.mul(2).add_(1)"]),
        ("w = eye(4); w.mul_(2).sum()", "w.mul_(2)", []),
        ("w = eye(4); w.copy_(v)", "w.copy_(v)", []),
        ("self.w.mul_(2).add_(1)", "self.w.mul_(2)", []),
        ("y = self.w.mul_(2)", "self.w.mul_(2)", []),
        ("[w.mul_(2) for w in ws]", "w.mul_(2)", []),
        ("y = w.mul_(2).add_(1)", "w.mul_(2)", ["y = w.mul(2).add_(1)"]),
        ("def f(bank):\n    bank[0] = 1\n    return len(bank)", "bank[0]", []),
    ],
)
def test_a_write_is_never_dropped(place, statement, write, expected):
    assert [
        each.strip()
        for each in results(FixHint(Mistake.IN_PLACE_WRITE, place(statement, write), (None, None)))
    ] == expected


@pytest.mark.parametrize(
    "mended",
    [
        "+opt.zero_grad()\nloss.backward()\nif finite(norm):\n    opt.step()",
        "+opt.zero_grad()\nloss.backward()\nif bad(norm):\n    continue\nopt.step()",
        "+opt.zero_grad()\nfor part in x:\n    f(part).backward()\nopt.step()",
        "a.backward()\nother.step()\n+opt.zero_grad()\nb.backward()\nc.backward()\nopt.step()",
        "loss.backward()\nif i % k == 0:\n    opt.step()\n    +opt.zero_grad()",
        "loss.backward()\nif i % k:\n    continue\nopt.step()\n+opt.zero_grad()",
        "loss.backward()\nif i % k == 0:\n    if finite(norm):\n        opt.step()\n    +opt.zero_grad()",
        "accumulate(x)\nif finite(norm):\n    opt.step()\n+opt.zero_grad()",
    ],
)
def test_zero_grad_goes_where_it_runs_on_every_path(place, mended):
    assert_first_edit(place, f"for x in data:\n{textwrap.indent(mended, '    ')}\n", "opt.step()")


@pytest.mark.parametrize(
    "mended",
    [
        """
        for t in ticks:
            h = cell(h)
            loss = loss + f(h)
            if t % 20 == 19:
                loss.backward()
                loss, start = 0, time.time() - start
                +h = h.detach()
        """,
        """
        def step(x, state):
            out, state = rnn(x, state)
            loss = f(out)
            loss.backward()
            +state = state.detach()
            return loss, state
        """,
        """
        def step(self, x):
            out, self.h = self.rnn(x, self.h)
            with timer:
                loss.backward()
            +self.h = self.h.detach()
        """,
        """
        class Net:
            def forward(self, x):
                self.h = cell(h)
                return self.h
        model = Net().to(device)
        for x in data:
            loss = criterion(model(x))
            loss.backward()
            +model.h = model.h.detach()
        """,
    ],
)
def test_a_state_is_detached_where_its_window_ends(place, mended):
    assert_first_edit(place, textwrap.dedent(mended).lstrip("\n"), "loss.backward()")


@pytest.mark.parametrize(
    "carried", ["loss = loss + f(x)", "parts.append(f(x)); loss = g(parts); parts = parts[-9:]"]
)
def test_what_was_never_reset_is_no_state(place, carried):
    program = f"for x in data:\n    {carried}\n    loss.backward()\n"
    assert not results(FixHint(Mistake.CARRIED_STATE, place(program, "loss.backward()")))


def assert_first_edit(place, mended, blamed):
    """The lines that start with a plus are those to be inserted."""
    lines = mended.splitlines(keepends=True)
    program = "".join(line for line in lines if not line.lstrip().startswith("+"))
    hint = FixHint(Mistake.NEVER_CLEARED, place(program, blamed))
    if "backward" in blamed:
        made = place(program, "cell(h)") if "cell(h)" in program else None
        hint = FixHint(Mistake.CARRIED_STATE, hint.place, (made,))
    assert results(hint)[0] == mended.replace("    +", "    ")


def test_a_preview_says_where_it_is_unless_it_changes_the_blamed_line(place):
    program = "for x in data:\n    loss = f(x).detach()\n    loss.backward()\n    opt.step()\n"
    shown = suggest.previews(
        {
            0: FixHint(Mistake.NEVER_CLEARED, place(program, "opt.step()")),
            1: FixHint(Mistake.EXPLICIT_CUT, place(program, "f(x).detach()"), (None,)),
        }
    )
    assert shown == {
        0: " train.py:3\n loss = f(x).detach()\n+opt.zero_grad()\n loss.backward()",
        1: "-loss = f(x).detach()\n+loss = f(x)",
    }
