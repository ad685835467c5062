"""`t.peak`, under `memory=True` and after an out-of-memory error."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import graphscope
from graphscope._record import peak as peak_module

ON_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA's allocator")

# Plain torch counts the live storages after each kernel. The trace cannot use a dispatch mode, so
# it does not see a temporary that lives only inside one function or one derivative.
COUNTER = """
    import weakref
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    class Counter(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.alive, self.peak = weakref.WeakSet(), 0
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.alive.update(t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
            return result
    with Counter() as counter:
        main()
"""
LANGUAGE_MODEL = """
    embed, head = nn.Embedding(500, 16), nn.Linear(16, 500)
    optimizer = torch.optim.Adam([*embed.parameters(), *head.parameters()])
    for length in (16, 200, 16):
        x = torch.randint(500, (length,))
        h = embed(x).tanh()
        logits = head(h)
        loss = F.cross_entropy(logits, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
LOGITS = 200 * 500 * 4  # bytes
FAILS = "torch.empty(2**49, dtype=torch.uint8)"


def random_program(seed):
    rng = random.Random(seed)
    width, batch, classes = (rng.choice(each) for each in ([32, 128], [4, 64, 512], [4, 300]))
    layers = [
        f"nn.Linear({width}, {width})",
        f"nn.LayerNorm({width})",
        f"Residual(nn.Linear({width}, {2 * width}), nn.GELU(), nn.Linear({2 * width}, {width}))",
        f"Checkpointed(nn.Linear({width}, {width}), nn.Tanh(), nn.Linear({width}, {width}))",
        *("nn.ReLU()", "nn.Tanh()", "nn.Dropout(0.1)"),
    ]
    body = ", ".join([layers[0], *rng.choices(layers, k=rng.randint(3, 8))])
    optimizer = rng.choice(["SGD(", "SGD(momentum=0.9, ", "Adam(", "AdamW(foreach=True, "])
    return f"""
        class Residual(nn.Sequential):
            def forward(self, x):
                return x + super().forward(x)
        class Checkpointed(nn.Sequential):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant={rng.random() < 0.5})
        def main():
            model = nn.Sequential({body}, nn.Linear({width}, {classes}))
            optimizer = torch.optim.{optimizer}lr=0.01, params=model.parameters())
            for _ in range(3):
                optimizer.zero_grad(set_to_none={rng.random() < 0.7})
                for _ in range({rng.choice([1, 1, 2])}):
                    x, y = torch.randn({batch}, {width}), torch.randint({classes}, ({batch},))
                    F.cross_entropy(model(x), y).backward()
                optimizer.step()
    """


def total(rows, category=None):
    return sum(row.bytes for row in rows if category in (None, row.category))


@pytest.mark.parametrize("seed", range(30))
def test_the_peak_is_what_plain_torch_counts(run, seed):
    expected = run(random_program(seed), COUNTER, traced=False).names["counter"].peak
    result = run(random_program(seed), "main()", memory=True)
    assert result.error is None
    made = [row for row in result.trace.peak if not row.holder]  # and not by an earlier test
    assert total(made) == pytest.approx(expected, rel=0.05)


def test_the_peak_lists_the_temporaries_of_the_largest_step(run):
    trace = run(LANGUAGE_MODEL, memory=True).trace
    large = [(r.category, r.location.source.split()[0], r.bytes) for r in trace.peak[:3]]
    assert sorted(large) == [
        ("other", "logits", LOGITS),
        ("other", "loss", 2 * LOGITS),  # the gradients of the logits and of their logarithms
        ("saved for backward", "loss", LOGITS),
    ]
    weights = (500 * 16 * 2 + 500) * 4
    assert total(trace.peak, "parameters") == weights
    assert total(trace.peak, "optimizer state") == pytest.approx(2 * weights, abs=12)
    assert total(trace.peak, "gradients") == 0
    assert "in step 2, in the backward pass of train.py:8" in " ".join(str(trace).split())


def test_a_peak_inside_the_optimizers_step(run):
    program = """
        model, x = nn.Linear(300, 300, bias=False), torch.randn(2, 300)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    """
    trace, size = run(program, memory=True).trace, 300 * 300 * 4
    assert total(trace.peak, "gradients") == size
    assert total(trace.peak, "saved for backward") == 0
    assert [r.shape for r in trace.peak if r.category == "other" and r.bytes == size] == [
        (300, 300)
    ]
    assert "in the optimizer's step" in " ".join(str(trace.peak).split())


def test_a_tensor_from_before_the_block_is_listed_by_its_name(run):
    before = "forgotten = {'teacher': torch.zeros(1000, 1000)}"
    (row, *_) = run(LANGUAGE_MODEL, before=before, memory=True).trace.peak
    assert (row.location, row.bytes, row.holder) == (None, 4_000_000, "`forgotten['teacher']`")


def test_a_storage_that_is_resized_to_nothing_no_longer_counts(run):
    program = """
        weight = torch.ones(4, requires_grad=True)
        first = weight.repeat(1000)
        first.untyped_storage().resize_(0)
        second = weight.repeat(1500)
    """
    made = [row for row in run(program, memory=True).trace.peak if not row.holder]
    assert total(made) == 16 + 1500 * 16


@pytest.mark.parametrize("seed", range(4))
def test_following_the_storages_changes_nothing(run, seed):
    program = random_program(seed).rstrip() + "\n            return model", "model = main()"
    bare, traced = run(*program, traced=False), run(*program, memory=True)
    for ours, theirs in zip(*(r.names["model"].parameters() for r in (traced, bare)), strict=True):
        assert torch.equal(ours, theirs) and torch.equal(ours.grad, theirs.grad)


def test_what_the_allocator_has_beyond_the_rows_is_not_accounted_for(run, monkeypatch):
    monkeypatch.setattr(peak_module, "allocator_figure", lambda device, name: 10 * 2**20)
    trace = run(LANGUAGE_MODEL, memory=True).trace
    rest = (10 * 2**20 - total(trace.peak)) / 2**20
    assert f"so {rest:.3g} MiB is not accounted for" in " ".join(str(trace.peak).split())


def test_the_peak_is_saved_and_needs_its_option(run, tmp_path):
    trace = run(LANGUAGE_MODEL, memory=True).trace
    loaded = graphscope.load(trace.save(tmp_path / "report.json"))
    assert [(r.category, r.shape, r.bytes) for r in loaded.peak] == [
        (r.category, r.shape, r.bytes) for r in trace.peak
    ]
    without = run(LANGUAGE_MODEL).trace.peak
    assert not without and "memory=True" in str(without)


# After an out-of-memory error


def failing(replaced, instead):
    assert replaced in LANGUAGE_MODEL
    return LANGUAGE_MODEL.replace(replaced, instead)


def test_the_failing_line_its_request_and_what_was_alive_are_shown(run):
    result = run(failing("loss = F", f"length > 16 and {FAILS}; loss = F"))
    top, shown = result.trace.peak[0], " ".join(str(result.trace).split())
    assert (top.location.source.strip(), top.shape, top.bytes) == (
        "logits = head(h)",
        (200, 500),
        LOGITS,
    )
    assert "Allocating 512 TiB on" in shown
    assert "failed in step 2, at train.py:8" in shown
    assert result.trace.memory[0].location.source.strip() == "logits = head(h)"


def test_a_temporary_that_no_variable_holds_is_among_them(run):
    result = run(f"model = nn.Linear(4, 500)\nmodel(torch.ones(200, 4)) + {FAILS}")
    assert (result.trace.peak[0].shape, result.trace.peak[0].bytes) == ((200, 500), LOGITS)


@pytest.mark.parametrize(
    ("register", "where"),
    [
        ("logits.register_hook", "in the backward pass of train.py:12"),
        ("optimizer.register_step_pre_hook", "in the optimizer's step at"),
    ],
)
def test_running_out_in_backward_or_in_the_update(run, register, where):
    fail = "def fail(*_):\n    raise torch.OutOfMemoryError('Tried to allocate 312.00 MiB.')"
    result = run(fail, failing("loss = F", f"length > 16 and {register}(fail); loss = F"))
    shown = " ".join(str(result.trace).split())
    assert "Allocating 312 MiB" in shown and f"in step 2, {where}" in shown
    assert result.trace.peak[0].shape == (200, 500)


def test_an_error_that_the_program_handles_is_not_reported(run):
    handled = f"try:\n    {FAILS}\nexcept RuntimeError:\n    pass"
    assert not run(handled, LANGUAGE_MODEL).trace.peak


def test_taking_stock_computes_nothing(run):
    computed = []

    class Witness(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            computed.append(function)
            if function is torch.ops.aten.sin.default:
                computed.clear()
                raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")
            return function(*args, **kwargs or {})

    with Witness():
        result = run("model = nn.Linear(4, 500)", "model(torch.ones(200, 4)).exp().sin()")
    assert result.trace.peak[0].shape == (200, 500)
    assert not [function for function in computed if not function.is_view]


# On a real device

WORDS, WIDTH, TOKENS = 20_000, 256, 4096
LARGE_LOGITS = TOKENS * WORDS * 4


class Training:
    """A language model on CUDA that has taken one short step."""

    def __init__(self):
        with torch.device("cuda"):
            self.model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.step(16)
        gc.collect()
        torch.cuda.empty_cache()

    def step(self, length):
        x = torch.randint(WORDS, (length,), device="cuda")
        logits = self.model(x)
        loss = F.cross_entropy(logits, x)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


@ON_CUDA
def test_the_total_is_the_allocators():
    training = Training()
    weights = sum(each.nbytes for each in training.model.parameters())
    workspace = torch.cuda.memory_allocated() - 4 * weights  # cuBLAS's, which is no tensor
    torch.cuda.reset_peak_memory_stats()
    with graphscope.trace(show=False, memory=True) as trace:
        training.step(TOKENS)
        highest = torch.cuda.max_memory_allocated()
    assert total(trace.peak) == pytest.approx(highest - workspace, rel=0.05)
    assert trace._report.peak_moment.allocated == highest
    assert "not accounted for" in " ".join(str(trace.peak).split())


@ON_CUDA
def test_a_real_out_of_memory_error():
    training, trace = Training(), graphscope.trace(show=False)
    room = torch.cuda.memory_reserved() + 1.5 * LARGE_LOGITS
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError), trace:
            for length in (16, TOKENS):
                training.step(length)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    top, moment = trace.peak[0], trace._report.peak_moment
    assert (top.shape, top.bytes) == ((TOKENS, WORDS), LARGE_LOGITS)
    assert "self.model(x)" in top.location.source
    assert (moment.step, moment.device) == (2, "cuda:0")
    assert "cross_entropy" in moment.location.source
    assert moment.requested == pytest.approx(LARGE_LOGITS, rel=0.01)
    assert moment.allocated >= total(trace.peak)
