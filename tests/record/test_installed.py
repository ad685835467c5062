"""Code that a package manager or a hub has put there gets the diagnosis that a checkout gets."""

import sys
import textwrap

import pytest

LIBRARY = """
    import torch
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.out = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)
        def forward(self, x):
            h = self.body(x).sigmoid()
            {}
            return self.out(h)
"""
PROGRAM = """
    from shelf import Net
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(16, 4)).square().mean().backward()  # <-
    optimizer.step()
"""


@pytest.mark.parametrize(
    "fault",
    [
        "h = h.detach()",
        "h = torch.tensor(h.tolist())",
        "h += 1",
        "h.data.mul_(2)",
        "h = h.round()",
        "h = (h - 2).log()",
        "h.masked_fill(h > 0.5, 0)",
    ],
)
@pytest.mark.parametrize("home", ["site-packages", "torch/hub/repo", "transformers_modules"])
def test_the_users_call_comes_first_and_the_librarys_line_next(run, tmp_path, fault, home):
    def diagnose(folder):
        folder.mkdir(parents=True)
        (folder / "shelf.py").write_text(textwrap.dedent(LIBRARY).format(fault), encoding="utf-8")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            result = run(PROGRAM)
        del sys.modules["shelf"]
        return result

    (expected,) = diagnose(tmp_path / "checkout").alarms
    found = diagnose(tmp_path / home).assert_blames(expected.kind)
    assert found.spans[0].source.strip() == expected.location.source.strip() == fault
    for field in ("message", "severity", "parameters"):
        assert getattr(found, field) == getattr(expected, field)


def test_layers_that_a_library_keeps_in_a_plain_list(run, tmp_path, monkeypatch):
    library = textwrap.dedent(LIBRARY).format("h = self.more[0](h)")
    library = library.replace(
        "    def forward",
        "        self.more = []\n        self.more += [torch.nn.Linear(4, 4)]\n    def forward",
    )
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "shelf.py").write_text(library, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    (finding,) = run(PROGRAM).alarms
    del sys.modules["shelf"]
    assert finding.location.source == "model = Net()"
    assert finding.spans[0].source.strip() == "self.more = []"
