"""One side of a comparison: the report of one process, or those of a job's ranks."""

from __future__ import annotations

from collections.abc import Sequence

from graphscope._compare.ranks import assembled
from graphscope._compare.step import Step
from graphscope._report.first_steps import StepRecord
from graphscope._report.graph import Graph, Role
from graphscope._report.report import Report

OPAQUE = ("torch.compile", "TorchScript")  # how the gaps begin that tell of compiled code


class Side:
    """One run, whose steps count from 1. Raises `ValueError` if the run cannot be compared."""

    def __init__(self, name: str, reports: Report | Sequence[Report]) -> None:
        """`name` is what messages call it: "the reference" or "the other run"."""
        given = [reports] if isinstance(reports, Report) else list(reports)
        self.name = name
        self.reports = sorted(given, key=lambda report: report.rank.rank if report.rank else 0)
        self.ranks = [report.rank.rank if report.rank else 0 for report in self.reports]
        sizes = {report.rank.size if report.rank else 1 for report in given}
        if not given or len(sizes) > 1 or len(set(self.ranks)) < len(given):
            raise ValueError(f"{name} must be one report, or the reports of the ranks of one job")
        self.size = sizes.pop()
        for report in self.reports:
            self._check_has_values(report)
        self.record = self.reports[0].first_steps[0].run
        self.perturbed: Side | None = None
        counts = (sum(not step.is_rest for step in report.first_steps) for report in self.reports)
        self.steps = min(counts)  # that every rank has a record of

    def _check_has_values(self, report: Report) -> None:
        name = self.name.removesuffix(" run")
        if not report.first_steps:
            raise ValueError(f"{name} run has no values: trace it with values=True, or --values")
        first = report.first_steps[0]
        if not any(node.value and node.role is Role.OPERATION for node in first.graph):
            why = f"it {first.run.failure}" if first.run and first.run.failure else ""
            raise ValueError(f"{name} run has nothing to compare: {why or 'it used no parameter'}")

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.size)) - set(self.ranks))

    @property
    def failure(self) -> str:
        """Completes "the run ...", if an exception ended it."""
        # When one rank fails, the others go on until a collective finds that it has gone.
        for report in sorted(
            self.reports, key=lambda each: sum(len(s.graph) for s in each.first_steps)
        ):
            if (record := report.first_steps[0].run) and record.failure:
                return record.failure
            if record is None and report.doubt.startswith(("the block ended", "the block was")):
                return report.doubt.removeprefix("the block ")  # format 3 says so only there
        return ""

    @property
    def stepped(self) -> bool:
        return self.reports[0].stepped

    @property
    def steps_run(self) -> int:
        """How many steps ran, whether recorded or not. A run with no update is one step."""
        return self.reports[0].steps if self.stepped else 1

    @property
    def has_rest(self) -> bool:
        """Whether it computed anything after its last step."""
        return all(len(report.first_steps) > self.steps for report in self.reports)

    def step(self, number: int) -> Step:
        """A step that it has no record of is empty."""
        local = self._records(number)
        step = Step(local if self.missing_ranks else assembled(local), self.record)
        step.shards, step.following = local, self._records(number + 1)
        step.unchanged = [report.unchanged for report in self.reports]
        step.has_opaque_code = any(gap.startswith(OPAQUE) for gap in self.reports[0].gaps)
        step.perturbed = self.perturbed.step(number) if self.perturbed else None
        return step

    def _records(self, number: int) -> list[StepRecord]:
        steps = (report.first_steps[number - 1 : number] for report in self.reports)
        return [each[0] if each else StepRecord(Graph()) for each in steps]
