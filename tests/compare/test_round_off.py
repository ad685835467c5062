"""`diff` tells round-off from a fault: in convolutions, in low precisions and over several steps."""

import pytest
import torch

import graphscope
from graphscope._compare.runs import compare
from graphscope._record.perturb import perturbed_weights

CONVOLUTIONS = """
    torch.manual_seed(SEED)
    layers = [nn.Conv2d(3, 16, 3, padding=1)]
    for _ in range(4):
        layers += [nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
    body, head = nn.Sequential(*layers, nn.MaxPool2d(2)), nn.Linear(16, 10)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=1e-3)
    for step in range(5):
        x, y = torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=False):
            features = body(x)
            pooled = features.mean((2, 3))
        F.cross_entropy(head(pooled.float()), y).backward()
        optimizer.step()
"""
CHANNELS_LAST = ("body(x)", "body(x.contiguous(memory_format=torch.channels_last))")
POOLED = ("features.mean((2, 3))", "F.adaptive_avg_pool2d(features, 1).flatten(1)")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("texts", [(), CHANNELS_LAST, POOLED], ids=["itself", "layout", "pooling"])
def test_a_convolutional_model_agrees_with_a_harmless_rewrite(edited, texts, seed):
    edited(CONVOLUTIONS, *texts, before=("SEED", str(seed))).assert_clean()


@pytest.mark.parametrize("seed", range(3))
def test_a_convolutional_model_in_bfloat16_does_not_diverge_from_a_rewrite(edited, seed):
    settings = ("SEED", str(seed), "enabled=False", "enabled=True")
    diagnosis = edited(CONVOLUTIONS, *CHANNELS_LAST, before=settings)
    assert not diagnosis.findings, str(diagnosis)


@pytest.mark.parametrize("precision", ["enabled=False", "enabled=True"])
def test_a_fault_in_a_convolutional_model_is_larger_than_round_off(edited, precision):
    texts = ("features.mean((2, 3))", "features[..., 1:].mean((2, 3)) * 1.1", *CHANNELS_LAST)
    edited(CONVOLUTIONS, *texts, before=("SEED", "0", "enabled=False", precision)).assert_blamed()


def test_data_that_is_stored_in_bfloat16_does_not_widen_the_tolerance(edited):
    program = """
        first, last = nn.Linear(8, 16), nn.Linear(16, 4)
        x = torch.randn(8, 8).bfloat16()
        last(first(x.float()).tanh()).square().mean().backward()
    """
    edited(program, ".tanh()", ".tanh() * 1.001").assert_blamed("1.001 times the reference's")


# The sine of a large number turns one rounding of its input into a visible difference.
SENSITIVE = """
    torch.manual_seed(1)
    first, last = nn.Linear(64, 64), nn.Linear(64, 4)
    h = first(torch.randn(16, 64))
    with torch.no_grad():
        out = last((h * 30000.0).sin())
"""


@pytest.mark.parametrize(
    ("rewrite", "verdict"), [("(h / 7 * 210000.0)", "clean"), ("(h * 30000.0 + 0.2)", "problems")]
)
def test_the_perturbed_reference_decides_what_is_noise(run, rewrite, verdict):
    def rerun():
        calls.append(1)
        with perturbed_weights():
            return run(SENSITIVE, values=True).trace._report

    calls = []
    texts = (SENSITIVE, SENSITIVE.replace("(h * 30000.0)", rewrite))
    reference, other = (run(text, values=True).trace for text in texts)
    assert graphscope.diff(reference, other).verdict == "problems"
    assert compare(reference._report, other._report, rerun=rerun).verdict == verdict
    assert calls == [1]


def test_perturbing_changes_each_weight_by_one_rounding_and_draws_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    x, before = torch.randn(2, 32), [each.clone() for each in model.parameters()]
    state = torch.get_rng_state()
    with perturbed_weights():
        model(x), model(x)
    assert torch.get_rng_state().equal(state)
    for now, then in zip(model.parameters(), before, strict=True):
        assert 0 < (now / then - 1).abs().max() <= 2**-22
