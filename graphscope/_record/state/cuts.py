"""Why a result is off the graph, and which line is to blame for that."""

from __future__ import annotations

import inspect
import threading
from types import CodeType, FrameType

import torch

from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, Op, merge
from graphscope._facts.places import Place, Site
from graphscope._facts.record import Facts
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import Frames, Owner, owner_of, stack
from graphscope._record.intercept.operators import CallType, Invocation, Observation
from graphscope._record.intercept.variables import local_variables

_MAX_OPEN_FUNCTIONS = 256
_NO_RSAMPLE = ("Bernoulli", "Binomial", "Poisson", "Geometric", "VonMises", "MixtureSameFamily")
# How a sample meets its own distribution in a log-probability or a straight-through estimator.
_SCORES = operations.named("""
    sub rsub mul where xlogy binary_cross_entropy binary_cross_entropy_with_logits
    gaussian_nll_loss poisson_nll_loss mse_loss l1_loss
""")
_KEEPS_SAMPLE = operations.named("detach data clamp stack cat getitem")


class _ThreadState(threading.local):
    """Grad mode belongs to a thread."""

    switched_off: Site | None = None
    suspended: Site | None = None  # what had it off before an enable_grad block


class Cuts:
    """Tells how a value left the graph. It follows grad mode, to know who switched it off."""

    def __init__(self, facts: Facts, frames: Frames) -> None:
        self.samples: set[Cut] = set()
        # The line and time of each Function.apply whose node is still to be met, by its number.
        self.applied: dict[int, tuple[Site, str, int]] = {}
        self._facts = facts
        self._frames = frames
        self._thread = _ThreadState()
        self._forwards: dict[CodeType, str | None] = {}

    def observe_grad_mode(self, invocation: Invocation) -> Observation:
        was_on = torch.is_grad_enabled()
        yield
        if torch.is_grad_enabled() == was_on:
            return
        state, switch = self._thread, _outside_grad_mode(invocation.frame)
        restoring = switch[0] == "__exit__"
        if was_on:
            state.switched_off = state.suspended if restoring else self._switch_site(switch[1])
        else:
            state.suspended = state.suspended if restoring else state.switched_off
            state.switched_off = None

    def _switch_site(self, frame: FrameType) -> Site:
        site = self._frames.site(frame)
        if not frame.f_code.co_filename.endswith("_contextlib.py"):
            return site
        code = getattr(local_variables(frame).get("func"), "__code__", None)
        if code is None:
            return site
        decorator = Place(code.co_filename, code.co_firstlineno, function=code.co_qualname)
        match owner_of(decorator.file):
            case Owner.USER:
                return Site(decorator)
            case Owner.LIBRARY:
                return Site(decorator, None, site.own)
        return Site(site.place, decorator, site.caller)

    def in_function(self) -> bool:
        """Inside a custom Function's forward, where forward-mode AD is off too."""
        return not compat.forward_ad_is_on() and not torch.is_inference_mode_enabled()

    def function_call(self, invocation: Invocation, now: int) -> tuple[Site, str, int]:
        number = compat.sequence_number() - 1
        forward, name = self._running_function(invocation.frame)
        if forward is None or forward.f_back is None:
            return invocation.call.site, name, now
        site = self._frames.site(forward.f_back)
        known = self.applied.get(number)
        if known is None or known[0] != site:
            if len(self.applied) >= _MAX_OPEN_FUNCTIONS:
                del self.applied[next(iter(self.applied))]
            known = self.applied[number] = (site, name, now)
        return known

    def _running_function(self, start: FrameType) -> tuple[FrameType | None, str]:
        """The frame of the innermost Function's forward. `apply` has none in every torch."""
        for frame in stack(start):
            code = frame.f_code
            if code.co_name == "forward":
                if code not in self._forwards:
                    self._forwards[code] = _function_with(code, torch.autograd.Function)
                if name := self._forwards[code]:
                    return frame, name
        return None, "Function"

    def explain(self, invocation: Invocation, now: int) -> Cut:
        """The cut by which this call's result, made from values on the graph, is not on it."""
        name, site = invocation.operator.name, invocation.call.site
        if self.in_function():
            site, name, _ = self.function_call(invocation, now)
            kind = CutKind.COMPILED if name == compat.COMPILED else CutKind.FUNCTION
            return self._cut(kind, name, site, invocation)
        if name in operations.EXPLICIT_CUTS or invocation.operator.call_type is CallType.ESCAPE:
            return self._cut(CutKind.EXPLICIT, name, site, invocation)
        if torch.is_inference_mode_enabled():
            return self._cut(CutKind.INFERENCE, "inference_mode", site, invocation)
        if torch.is_grad_enabled():
            return self._cut(
                CutKind.DISCRETE, "sample" if _samples(site) else name, site, invocation
            )
        switch = self._thread.switched_off
        if switch is None:
            return self._cut(CutKind.NO_GRAD, "no_grad", site, invocation)
        if _samples(switch):
            discrete = switch.via.partition(".")[0].endswith(_NO_RSAMPLE)
            return self._cut(
                CutKind.DISCRETE if discrete else CutKind.SAMPLE, "sample", switch, invocation
            )
        return self._cut(CutKind.NO_GRAD, "no_grad", switch, invocation)

    def _cut(self, kind: CutKind, name: str, site: Site, invocation: Invocation) -> Cut:
        cut = self._facts.flow.cut(kind, name, site)
        if cut.effect is None:
            cut.note_first_effect(invocation.call.site, self._frames.callers(invocation.frame))
            if kind in (CutKind.SAMPLE, CutKind.SAMPLER):
                self.samples.add(cut)
        return cut

    def sampler(self, invocation: Invocation) -> Cut:
        return self._cut(
            CutKind.SAMPLER, invocation.operator.name, invocation.call.site, invocation
        )

    def note_scoring(self, invocation: Invocation, sources: list[Op | None]) -> None:
        """A sample that meets its own distribution again needs no gradient through it."""
        site = invocation.call.site
        scoring = (site.via or site.place.function).endswith("log_prob")
        if not scoring and invocation.operator.name not in _SCORES:
            return
        operands = [op for op in sources if op]
        for sample in operands:
            for cut in self.samples.intersection(sample.detached_leaves):
                direct = sample.site and cut.site and sample.site.place[:2] == cut.site.place[:2]
                met = any(op is not sample and op.leaves & cut.leaves for op in operands)
                if scoring or (met and (direct or sample.name in _KEEPS_SAMPLE)):
                    cut.note_scored()


def sever(op: Op, cut: Cut) -> Op:
    """Put all that an operation reaches behind a cut."""
    mark(op, cut)
    op.leaves = 0
    return op


def note_added_back(addends: list[Op]) -> None:
    live = {each.id for each in addends if each.leaves}
    for constant in (each for each in addends if not each.leaves):
        for cut in constant.detached_leaves:
            cut.note_added_to(live)


def mark(op: Op, cut: Cut) -> None:
    cut.note_call(op.leaves, op.id)
    op.cut, op.detached_leaves = cut, merge(op.detached_leaves, {cut: op.leaves})


def _function_with(forward: CodeType, base: type) -> str | None:
    """The name of the subclass that has this `forward`."""
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        if getattr(inspect.unwrap(vars(cls).get("forward", len)), "__code__", None) is forward:
            return cls.__name__
        if name := _function_with(forward, cls):
            return name
    return None


def _samples(site: Site) -> bool:
    return site.via.endswith(".sample") and "distributions" in (site.torch_frame or site.place).file


def _outside_grad_mode(start: FrameType) -> tuple[str, FrameType]:
    """The method of no_grad or its like that was called, and the frame that called it."""
    method = ""
    for frame in stack(start):
        if not frame.f_code.co_filename.endswith("grad_mode.py"):
            return method, frame
        method = frame.f_code.co_name
    return method, start
