"""The proof of `graphscope fix`, on programs that are measured in this process."""

import sys
import types

import pytest
import torch

from graphscope._fix import proof
from graphscope._fix.measurements import Effect
from graphscope._fix.trial.measure import Measurer
from graphscope._fix.trial.variables import sketch_of
from graphscope._launch.seeds import seed


class LimitReached(BaseException):
    pass


@pytest.fixture
def measure(script, monkeypatch):
    def stop():
        raise LimitReached

    def measure_(program, setup):
        path, module = script(program), types.ModuleType("__main__")
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "program", module)
        # The tests' own variables are no part of the program.
        monkeypatch.setattr(
            "graphscope._fix.trial.variables.is_own_file", lambda file: file == str(path)
        )
        measurer, error = Measurer(setup, 4, stop), None
        seed(0)
        with measurer.installed():
            try:
                exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
            except LimitReached:
                pass
            except RuntimeError as raised:
                error = str(raised)
        return measurer.finish(error)

    return measure_


def loop(body, setup=""):
    lines = "\n    ".join(body.split("; "))
    return (
        "enc, dec, aux = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)\n"
        "opt = torch.optim.AdamW([*enc.parameters(), *dec.parameters(), *aux.parameters()])\n"
        f"log, bank, h, loss = [], torch.randn(8, 4), torch.zeros(8, 4), 0\n{setup}\n"
        f"for i in range(8):\n    x = torch.randn(8, 4)\n    {lines}\n"
    )


STEP = "; opt.zero_grad(); loss.backward(); opt.step()"
PATH, SAMPLE = Effect.OPENS_PATH, Effect.OPENS_SAMPLE
SAVED, WINDOW, CLEARS = Effect.SPARES_SAVED, Effect.CLOSES_WINDOW, Effect.CLEARS

PLAIN = loop("loss = dec(enc(x).detach()).square().mean()" + STEP)
NORMED = PLAIN + "    dec.bias.data -= dec.bias.grad / dec.bias.grad.norm()\n"
RESIDUAL = loop("z = enc(x); loss = dec(z + aux(z).detach()).square().mean()" + STEP)
CONSTANT = loop("z = enc(x); loss = 2 * aux(z).mean().item() + dec(z).square().mean()" + STEP)
CUT_OFF = loop("loss = dec(enc(x)).mean().detach()" + STEP)
THROUGH = loop(
    "z, q = enc(x), aux(x); y = z + (q - z).detach(); "
    "loss = (dec(y).square() + (z - q.detach()).square()).mean()" + STEP
)
BEHIND_ZERO = THROUGH.replace("\nfor i", "nn.init.zeros_(dec.weight)\nfor i")
TARGET = loop("loss = (enc(x) - enc(x.flip(0)).detach()).square().mean()" + STEP)
MASKED = loop("z = enc(x); m = z.detach().clone(); m[0] = 0; loss = dec(m).sum()" + STEP + "; log.append(z.tolist())")  # fmt: skip
LOGGED = loop("n = aux(x).norm().item(); log.append(n); loss = dec(x).sum() + n" + STEP)
LATER = loop("loss = dec(enc(x).detach() * (1 + 0 * i)).square().mean()" + STEP)
POLICY = loop(
    "d = torch.distributions.Normal(enc(x), aux(x).exp()); a = d.sample(); "
    "loss = (d.log_prob(a) * a.detach().square()).mean()" + STEP
)
LATENT = loop("m = enc(x); z = torch.distributions.Normal(m, 1).sample(); loss = dec(z).square().mean() + m.square().mean()" + STEP)  # fmt: skip
BANK = loop("loss = refresh(enc(x), bank)" + STEP, "def refresh(z, rows):\n    y = z * rows\n    rows[i] = 0\n    return y.sum()")  # fmt: skip
SQUASHED = loop("z = enc(x).tanh(); z += 1; loss = dec(z).sum()" + STEP)
WINDOWS = loop(
    "h = enc(x + h).tanh(); loss = loss + dec(h).square().mean(); if i % 2:; "
    "    opt.zero_grad();     loss.backward();     opt.step();     loss = 0"
)
CACHED = loop("h = enc(bank) if i == 0 else h; loss = dec(h).sum()" + STEP + "; pass")
NEVER = loop(
    "dec(x).sum().backward(); n = nn.utils.clip_grad_norm_(dec.parameters(), 1); opt.step()"
)
PILED = loop("dec(x).sum().backward(); if i % 2:;     opt.step()")
TWICE = loop("opt.zero_grad(); dec(x).sum().backward(); opt.step(); pass; enc(x).sum().backward(); opt.step()")  # fmt: skip
BY_HAND = loop(
    "loss = dec(enc(x).detach()).square().mean(); loss.backward(); "
    "for p in [*enc.parameters(), *dec.parameters()]:; "
    "    if p.grad is not None: p.data -= 0.1 * p.grad"
)
UNLISTED = loop("loss = dec(parts[0](x)).sum()" + STEP, "parts = [nn.Linear(4, 4)]\npass")


@pytest.mark.parametrize(
    ("program", "effect", "old", "new", "objection"),
    [
        (PLAIN, PATH, ".detach()", "", None),
        (PLAIN, PATH, ".detach()", ".detach().clone()", "gained anything"),
        (PLAIN, Effect.NONE, ".detach()", ".detach() * 2", "loss of backward pass 1"),
        (PLAIN, Effect.NONE, ".detach()", "", "gave `enc.weight` a gradient"),
        (NORMED, PATH, ".detach()", "", "nothing to compare"),
        (RESIDUAL, PATH, ".detach()", "", None),
        (CONSTANT, PATH, ".item()", "", None),
        (CUT_OFF, PATH, ".detach()", "", None),
        (BY_HAND, PATH, ".detach()", "", None),
        (THROUGH, PATH, "q.detach()", "q", None),
        (THROUGH, PATH, "z).detach()", "z)", "`enc.weight` became zero"),
        (BEHIND_ZERO, PATH, "z).detach()", "z)", "`enc.weight` became zero"),
        (TARGET, PATH, ".detach()", "", "changed the gradient of `enc.weight`"),
        (MASKED, PATH, ".detach()", "", None),
        (MASKED, PATH, ".detach().clone()", "", "which the program keeps"),
        (LOGGED, PATH, ".item()", "", "`log.0` would hold on"),
        (LATER, PATH, ".detach() * (1 + 0 * i)", " * (1 + (i > 2))", "loss of backward pass 4"),
        (POLICY, SAMPLE, ".sample", ".rsample", "for one loss term"),
        (LATENT, SAMPLE, ".sample", ".rsample", None),
        (BANK, SAVED, "z * rows", "z * rows.clone()", None),
        (BANK, SAVED, "rows[i]", "rows = rows.clone(); rows[i]", "changed `bank`"),
        (SQUASHED, SAVED, "z += 1", "z = z + 1", None),
        (SQUASHED, SAVED, "z += 1", "z = z.detach() + 1", "`enc.weight` then got no gradient"),
        (WINDOWS, WINDOW, "loss = 0", "loss, h = 0, h.detach()", None),
        (WINDOWS, WINDOW, "x + h", "x + h.detach()", "changed the gradient of `enc.weight`"),
        (CACHED, WINDOW, "pass", "h = h.detach()", "`enc.weight` then got no gradient"),
        (NEVER, CLEARS, "dec(x)", "opt.zero_grad(); dec(x)", None),
        (NEVER, CLEARS, "dec(x)", "opt.zero_grad(set_to_none=False); dec(x)", None),
        (NEVER, CLEARS, "dec(x)", "i % 2 or opt.zero_grad(); dec(x)", "applied twice"),
        (PILED, CLEARS, "opt.step()", "opt.step(); opt.zero_grad()", None),
        (PILED, CLEARS, "dec(x)", "opt.zero_grad(); dec(x)", "threw away"),
        (TWICE, CLEARS, "pass", "opt.zero_grad()", "some other call is out of place"),
        (UNLISTED, Effect.NONE, "pass", "opt.add_param_group({'params': parts[0].weight})", None),
    ],
    ids=lambda value: "" if isinstance(value, str) and "\n" in value else None,
)
def test_an_edit_passes_only_if_it_does_no_more_than_its_effect(
    measure, program, effect, old, new, objection
):
    assert program.count(old) == 1
    setup = proof.reference_setup(effect)
    reference = measure(program, setup)
    edited = measure(program.replace(old, new), proof.edited_setup(setup, reference))
    assert (reference.error, edited.error) == (None, None)
    said = list(proof.objections(effect, reference, edited, proof.Noise()))
    assert any(objection in each for each in said) if objection else not said, said


def test_what_was_not_compared_is_said(measure):
    program = CONSTANT.replace(
        "\nfor i", "import time; now = time.time_ns(); many = [0] * 500\nfor i"
    )
    setup = proof.reference_setup(PATH)
    old, again = (measure(program, setup) for _ in range(2))
    new = measure(program.replace(".item()", ""), proof.edited_setup(setup, old))
    noise = proof.measure_noise(old, again)
    assert "changed `now`" in next(proof.objections(PATH, old, new, proof.Noise()))
    assert not list(proof.objections(PATH, old, new, noise))
    text = "\n".join(proof.not_compared(old, new, noise))
    assert "from run to run anyway (`now`)" in text
    assert "too many" in text


@pytest.mark.parametrize(("jitter", "is_comparable"), [(1e-3, True), (10, False)])
def test_gradients_may_vary_a_little_between_runs(measure, jitter, is_comparable):
    program = f"""
        import random
        model = nn.Linear(4, 1)
        model.weight.register_hook(lambda g: g * (1 + {jitter} * random.SystemRandom().random()))
        for i in range(30):
            model(torch.ones(4)).backward()
    """
    setup = proof.reference_setup(Effect.NONE)
    old, again, new = (measure(program, setup) for _ in range(3))
    assert list(proof.objections(Effect.NONE, old, new, proof.Noise()))
    objections = list(proof.objections(Effect.NONE, old, new, proof.measure_noise(old, again)))
    assert objections == [] if is_comparable else "even without it" in objections[0]


def test_a_sketch_tells_one_row_and_a_swap_in_a_large_tensor():
    bank = torch.randn(10_000, 128)
    sketch = sketch_of(bank)
    assert sketch.matches(sketch_of(bank.T.contiguous().T))
    assert not sketch.matches(sketch_of(bank.index_fill(0, torch.tensor(9_999), 0)))
    assert not sketch.matches(sketch_of(bank[[1, 0, *range(2, 10_000)]]))
    assert not sketch.matches(sketch_of(bank.index_fill(0, torch.tensor(0), torch.nan)))
