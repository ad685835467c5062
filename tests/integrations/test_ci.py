"""GitHub's annotations, and SARIF."""

import json
import re
import urllib.parse

import pytest

from graphscope._api.diagnosis import Loaded
from graphscope._cli.main import main
from graphscope._report.finding import Finding, Location, Severity
from graphscope._report.report import Report

CUT = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    h = (model[0](torch.ones(2)) * len("SECRET")).detach()
    model[1](h).backward()
"""


@pytest.fixture(autouse=True)
def on_github(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def commands(output):
    return [line for line in output.splitlines() if line.lstrip().startswith("::")]


def sarif_run(path):
    log = json.loads(path.read_text())
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    return run


@pytest.mark.slow
def test_run_marks_the_line_from_the_repositorys_root(script, cli, tmp_path):
    (tmp_path / "src").mkdir()
    path = script(CUT, name="src/train.py")
    done = cli("run", "--sarif", "../out.sarif", "train.py", cwd=tmp_path / "src")
    (line,) = commands(done.stdout)
    assert re.match(r"::(error|warning) file=src/train.py,line=3,col=5,endColumn=54,title=", line)

    run = sarif_run(tmp_path / "out.sarif")
    (result,), (rule,) = run["results"], run["tool"]["driver"]["rules"]
    assert (result["ruleId"], rule["id"]) == ("graph-cut", "graph-cut")
    assert line.startswith(f"::{result['level']} ")
    place = result["locations"][0]["physicalLocation"]
    assert place["artifactLocation"] == {"uri": "src/train.py"}
    region = place["region"]
    source = path.read_text().splitlines()[region["startLine"] - 1]
    assert source[region["startColumn"] - 1 : region["endColumn"] - 1] == source[4:]
    assert "SECRET" not in line + json.dumps(run)


def saved(*findings, steps=1):
    return str(Loaded(Report(findings, (), (), steps, True, program="a.py")).save("r.json"))


def test_the_users_text_stays_text(capsys, tmp_path):
    place = Location("a, b: 100%.py", 2)
    odd = Finding("odd", Severity.WARNING, "`f[0](x)` {0} 5%0A\n::error::no", place, fix="do")
    main(["show", "--sarif", "out.sarif", saved(odd)])
    line = commands(capsys.readouterr().out)[-1]
    properties, message = re.fullmatch(r"::warning ([^:]*)::(.*)", line).groups()
    assert properties == "file=a%2C b%3A 100%25.py,line=2,title=graphscope odd"
    assert urllib.parse.unquote(message).startswith("`f[0](x)` {0} 5%0A")
    assert message.endswith("%0Afix: do")

    (result,) = sarif_run(tmp_path / "out.sarif")["results"]
    assert result["message"]["text"].startswith(r"`f\[0\](x)` {{0}}")
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert uri == "a%2C%20b%3A%20100%25.py"


def test_notes_are_no_annotations_and_inconclusive_is_no_success(capsys, tmp_path):
    report = saved(Finding("odd", Severity.NOTE, "words", None), steps=0)
    for flags, count in (([], 0), (["--notes"], 1)):
        assert main(["show", "--sarif", "out.sarif", *flags, report]) == 3
        run = sarif_run(tmp_path / "out.sarif")
        assert (len(run["results"]), run["invocations"][0]["executionSuccessful"]) == (count, False)
    assert commands(capsys.readouterr().out) == []


def test_elsewhere_there_are_no_annotations(capsys, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS")
    main(["show", saved(Finding("odd", Severity.ERROR, "words", None))])
    assert commands(capsys.readouterr().out) == []


def test_pytest_annotates_a_fault_once_and_not_an_expected_one(pytester):
    pytester.makepyfile(
        test_it="""
        import pytest, torch
        @pytest.mark.parametrize("_", "ab")
        def test_broken(_):
            torch.nn.Linear(2, 1)(torch.ones(2)).detach().requires_grad_().backward()
        @pytest.mark.xfail
        def test_known():
            torch.nn.Linear(2, 1)(torch.ones(2)).detach().requires_grad_().backward()
        """
    )
    (line,) = commands(pytester.runpytest("--graphscope").stdout.str())
    assert re.match(r"::error file=\S*test_it\.py,line=4,", line)
