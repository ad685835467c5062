"""The history of a run, which has one row for each update.

The verdict, the first line of the diagnosis, the tables, the plots and the assertions all read this
history, so they cannot disagree.
"""

from __future__ import annotations

import enum
import marshal
import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from graphscope._facts.chain import Gradient, Loss, LossHistory, Movement, Streak
from graphscope._facts.flow import LeafSet, bits
from graphscope._facts.places import Site

MAX_STEPS = 4096  # evenly spaced steps that keep their loss, learning rate and joint norm
MAX_POINTS = 64  # evenly spaced steps that also keep the norm of each parameter's gradient

_FADE = 30  # times below all its earlier norms: the heat map keeps the step of such a fall
_LEAP = 3  # times the step of Adam or SGD, because rounding to the nearest at most doubles a step


class ParameterState(enum.StrEnum):
    """What an update did to a parameter, or why the update did nothing."""

    TRAINING = "training"
    FROZEN = "frozen"
    NO_GRADIENT = "no gradient"
    ZERO_GRADIENT = "zero gradient"
    NON_FINITE = "non-finite"
    NOT_OPTIMIZED = "not optimized"
    NOT_MOVING = "not moving"

    def __repr__(self) -> str:
        return repr(self.value)


_TRAINING = ParameterState.TRAINING  # an enum's attributes are slow to read


class WeightChange(Struct, gc=False):
    """What an update did to one leaf. The norms are scaled up from a sample of its elements."""

    size: float  # the norm of the leaf before the update
    step: float  # the norm of the change
    is_sure: bool  # a step of 0 is no accident of which elements were sampled
    is_of_one_row: bool  # so the step says whether the leaf moves, and not how far


@dataclass(slots=True)
class Row:
    """One update. Its dicts are by the index of a leaf, and a norm of None was not readable."""

    site: Site | None
    step: int = 0
    time: int = 0
    losses: list[tuple[LossHistory, Loss]] = field(default_factory=list)  # that it applies
    norms: dict[int, float | None] = field(default_factory=dict)  # of the gradients that it applies
    unclipped_norm: float | None = None  # of those gradients together, if they have been clipped
    missing: LeafSet = 0  # these require grad, and have no new gradient
    frozen: LeafSet = 0
    changes: dict[int, WeightChange] = field(default_factory=dict)
    rates: dict[int, float] = field(default_factory=dict)


@dataclass(slots=True)
class Course:
    """What all the rows say of one leaf. A *turn* is a step in which its optimizer stepped."""

    gradient: Gradient = field(default_factory=Gradient)
    movement: Movement = field(default_factory=Movement)
    state: ParameterState | None = None  # in its latest turn
    since: int = 0  # the first step of the unbroken run of turns with that state
    first_turn: int = 0
    last_turn: int = 0
    longest_wait: int = 1  # the most steps from one turn to the next
    last_trained: int = 0  # the step
    turns: int = 0
    least_norm: float = math.inf  # of its gradients, other than zero
    idle: Streak = field(default_factory=Streak)  # turns in which it did not train
    _before: tuple[ParameterState | None, int, Streak | None] = (None, 0, None)

    def take_turn(self, state: ParameterState, step: int, time: int) -> bool:
        """Return whether this is a new symptom, and not one that has come and gone before."""
        if step != self.last_turn:
            if self.last_turn and step - self.last_turn > self.longest_wait:
                self.longest_wait = step - self.last_turn
            self.first_turn, self.last_turn = self.first_turn or step, step
            self.turns += 1
            if state is not _TRAINING:
                self._before = self.state, self.since, self.idle.copy()
        elif state is _TRAINING is not self.state:
            # Several optimizers hold the leaf, and the first of them had nothing to apply.
            self.state, self.since, idle = self._before
            self.idle = idle or self.idle
        else:
            return False
        self.idle.note(state is not _TRAINING, step, time)
        has_changed = state is not self.state
        if has_changed:
            self.state, self.since = state, step
        if state is _TRAINING:
            self.last_trained = step
            return False
        beyond_usual = self.idle.length - self.idle.longest
        return beyond_usual == 1 or (has_changed and beyond_usual > 0)


@dataclass(slots=True)
class Step:
    """The updates of one iteration together. With no update, each backward pass is a step."""

    number: int
    losses: dict[LossHistory, float] = field(default_factory=dict)
    norms: dict[int, float] = field(default_factory=dict)  # only in the steps that plots show
    rate: float | None = None  # the highest learning rate
    grad_norm: float | None = None  # of all gradients together, before clipping
    applied_norm: float | None = None  # the same, after clipping
    is_clipped: bool = False
    usual_norm: float | None = None  # if `grad_norm` is a spike, the level that it jumped from
    usual_loss: float | None = None  # the same, for the loss

    @property
    def loss(self) -> float | None:
        return sum(self.losses.values()) if self.losses else None

    @property
    def clipped_norm(self) -> float | None:
        return self.applied_norm if self.is_clipped else None

    @property
    def is_spike(self) -> bool:
        return self.usual_norm is not None or self.usual_loss is not None


class _Level:
    """The recent sizes of one figure, which tell a spike from that figure's noise."""

    JUMP = 10  # times the largest recent size
    LEAST, MOST = 3, 32  # sizes
    SETTLES = 4  # spikes in a row, after which they count as the new level

    def __init__(self) -> None:
        self._sizes: deque[float] = deque(maxlen=self.MOST)
        self._in_a_row = 0

    def jumped_from(self, value: float | None) -> float | None:
        """The size before this value, if the value is a spike."""
        sizes = self._sizes
        if value is None or len(sizes) < self.LEAST or abs(value) <= self.JUMP * sizes[-1]:
            return None
        return sizes[-1] if 0 < self.JUMP * max(sizes) < abs(value) < math.inf else None

    def add(self, value: float | None, *, is_spike: bool) -> None:
        """A spike is left out, because it would hide the next one."""
        self._in_a_row = self._in_a_row + 1 if is_spike else 0
        is_usual = not 0 < self._in_a_row < self.SETTLES
        if value is not None and math.isfinite(value) and is_usual:
            self._sizes.append(abs(value))


class _Archive:
    """Finished steps without their norms. Packed into bytes, each takes a seventh of the memory."""

    def __init__(self) -> None:
        self.packed: dict[int, bytes] = {}  # by the step's number
        self._curves: dict[LossHistory, int] = {}

    def add(self, step: Step) -> None:
        curves = self._curves
        losses = {curves.setdefault(each, len(curves)): v for each, v in step.losses.items()}
        figures = (step.rate, step.grad_norm, step.applied_norm, step.is_clipped)
        self.packed[step.number] = marshal.dumps(
            (losses, *figures, step.usual_norm, step.usual_loss)
        )

    def steps(self) -> Iterator[Step]:
        curves = list(self._curves)
        for number, packed in self.packed.items():
            losses, *figures = marshal.loads(packed)
            yield Step(number, {curves[index]: v for index, v in losses.items()}, {}, *figures)


class History:
    """Folds each row into its step and into the course of each leaf. `RowMeter` adds the rows."""

    def __init__(self) -> None:
        self.of: defaultdict[int, Course] = defaultdict(Course)
        self.has_updates = False
        self.last_step = 0
        self.clipped_steps = 0  # in which the clipping made the gradients smaller
        self.unmeasured: LeafSet = 0  # these have had a gradient whose norm could not be taken
        self.symptoms = 0  # how many new ones the rows have shown
        self._steps: dict[int, Step] = {}  # the recent ones, and those whose norms are kept
        self._archive = _Archive()  # the others
        self._landmarks: set[int] = set()  # the steps with a spike or a new symptom
        self._thin_at = 2 * MAX_POINTS, 2 * MAX_STEPS
        self._norm_level, self._loss_level = _Level(), _Level()

    def add(self, row: Row) -> bool:
        """Return whether the row shows a new symptom."""
        if not self.has_updates:
            self._forget_passes(row.step)
        step, symptoms = self._step(row.step), self.symptoms
        for index, norm in row.norms.items():
            self._apply(row, index, norm)
            if norm is not None:
                step.norms[index] = norm
        for index in bits(row.missing) if row.missing else ():
            self._pass_over(row, index, ParameterState.NO_GRADIENT)
        for index in bits(row.frozen) if row.frozen else ():
            self._pass_over(row, index, ParameterState.FROZEN)
        self._add_figures(row, step)
        if self.symptoms > symptoms:
            self._landmarks.add(row.step)
        return self.symptoms > symptoms

    def _apply(self, row: Row, index: int, norm: float | None) -> None:
        course, step, time = self.of[index], row.step, row.time
        gradient, change = course.gradient, row.changes.get(index)
        if not course.turns:  # a new model, or a new part of one, has a level of its own
            self._norm_level, self._loss_level = _Level(), _Level()
        if norm is None:
            self.unmeasured |= 1 << index
        else:
            gradient.measured(step, norm)
            if 0 < norm < course.least_norm:
                if norm * _FADE < course.least_norm < math.inf:
                    self._landmarks.update((step - 1, step))
                course.least_norm = norm
        gradient.missing_grad.note(norm == 0, step, time)
        gradient.zeros = gradient.zeros + 1 if norm == 0 else 0
        if gradient.arrived[0] >= step:
            gradient.zeroed_later = norm == 0 and bool(gradient.arrived[1])
            gradient.arrived = 0, None
        is_still = change is not None and _move(course.movement, row, index, change, norm)
        if not math.isfinite((norm or 0) + (change.step if change else 0)):
            state = ParameterState.NON_FINITE
        elif norm == 0:
            state = ParameterState.ZERO_GRADIENT
        else:
            state = ParameterState.NOT_MOVING if is_still else _TRAINING
        self.symptoms += course.take_turn(state, step, time)

    def _pass_over(self, row: Row, index: int, state: ParameterState) -> None:
        course = self.of[index]
        if course.last_trained == row.step:
            return  # a second optimizer, or a second call of `step`, had nothing left to apply
        if state is ParameterState.NO_GRADIENT:
            course.gradient.missing_grad.note(True, row.step, row.time)
            if change := row.changes.get(index):
                _move(course.movement, row, index, change, None)
        self.symptoms += course.take_turn(state, row.step, row.time)

    def _add_figures(self, row: Row, step: Step) -> None:
        for curve, loss in row.losses:
            if loss.value is not None:
                step.losses[curve] = step.losses.get(curve, 0.0) + loss.value
        if row.rates:
            step.rate = max(step.rate or 0.0, *row.rates.values())
        if row.norms and None not in row.norms.values():
            applied = math.hypot(*row.norms.values())  # type: ignore[arg-type]
            before = applied if row.unclipped_norm is None else row.unclipped_norm
            was_reduced = is_reduced(step.grad_norm, step.clipped_norm)
            step.grad_norm = math.hypot(step.grad_norm or 0, before)
            step.applied_norm = math.hypot(step.applied_norm or 0, applied)
            step.is_clipped |= row.unclipped_norm is not None
            self.clipped_steps += is_reduced(step.grad_norm, step.clipped_norm) - was_reduced
        was_spike = step.is_spike
        step.usual_norm = self._norm_level.jumped_from(step.grad_norm)
        step.usual_loss = self._loss_level.jumped_from(step.loss)
        self.symptoms += step.is_spike and not was_spike

    def arrived(self, step: int, norms: dict[int, float]) -> None:
        """Keep the norms of gradients that no update has been applying."""
        for index, norm in norms.items():
            self.of[index].gradient.measured(step, norm)
        if norms and step >= self.last_step:
            record = self._step(step)
            record.norms |= norms
            if not self.has_updates:
                record.grad_norm = math.hypot(*record.norms.values())

    def backward_ran(self, curve: LossHistory, loss: Loss) -> None:
        """Keep the loss of a backward pass, for as long as the block has had no update."""
        if not self.has_updates and loss.value is not None and loss.step >= self.last_step:
            self._step(loss.step).losses[curve] = loss.value

    def _forget_passes(self, step: int) -> None:
        """The backward passes so far have turned out to be the first step."""
        norms = {index: norm for each in self._steps.values() for index, norm in each.norms.items()}
        self._steps, self._archive = {step: Step(step, norms=norms)}, _Archive()
        self.has_updates, self.last_step = True, step
        for course in self.of.values():
            course.gradient.step = min(course.gradient.step, step)

    def _step(self, number: int) -> Step:
        if number not in self._steps:
            if last := self._steps.get(self.last_step):
                self._norm_level.add(last.grad_norm, is_spike=last.usual_norm is not None)
                self._loss_level.add(last.loss, is_spike=last.usual_loss is not None)
            self._thin()
            self._steps[number] = Step(number)
            self.last_step = max(self.last_step, number)
        return self._steps[number]

    def _thin(self) -> None:
        """Keep memory flat. The spacing only ever doubles, so no step is dropped too early."""
        points, steps = self._thin_at
        if len(self._steps) <= points:
            return
        archive = self._archive
        for number in self._steps.keys() - self._thinned(sorted(self._steps), MAX_POINTS):
            archive.add(self._steps.pop(number))
        if len(archive.packed) > steps:
            kept = self._thinned(sorted(archive.packed), MAX_STEPS)
            archive.packed = {number: archive.packed[number] for number in kept}
            steps = len(kept) + MAX_STEPS
        self._thin_at = len(self._steps) + MAX_POINTS, steps

    def _thinned(self, numbers: Sequence[int], most: int) -> list[int]:
        changes = {course.since for course in self.of.values()}
        return thinned(numbers, most, self._landmarks | changes)

    def steps(self) -> list[Step]:
        """Every step, or in a very long run an even sample with each change of state and spike."""
        steps = {step.number: step for step in self._archive.steps()} | self._steps
        return [steps[number] for number in self._thinned(sorted(steps), MAX_STEPS)]

    def points(self) -> list[Step]:
        """The fewer steps that plots show, which are the same for every parameter."""
        return [self._steps[n] for n in self._thinned(sorted(self._steps), MAX_POINTS)]


def thinned(steps: Sequence[int], most: int, landmarks: Container[int]) -> list[int]:
    """The first step, the last, the landmarks, and at most so many evenly spaced steps."""
    stride = 1 << ((steps[-1] - 1) // most).bit_length() if steps else 1
    ends = {*steps[:1], *steps[-1:]}
    return [step for step in steps if not step % stride or step in landmarks or step in ends]


def is_reduced(before: float | None, clipped: float | None) -> bool:
    """Whether clipping changed a norm by more than the round-off between two measurements."""
    return before is not None and clipped is not None and clipped < 0.999 * before


def _move(
    movement: Movement, row: Row, index: int, change: WeightChange, norm: float | None
) -> bool:
    """Note one leaf's change, and return whether the leaf stood still in spite of a gradient."""
    rate = row.rates.get(index)
    movement.size, movement.step = change.size, change.step
    movement.is_sure, movement.is_of_one_row = change.is_sure, change.is_of_one_row
    movement.at, movement.gradient, movement.updated_at = row.step, norm, row.site
    movement.earlier_rate, movement.rate = movement.rate, rate
    if rate and rate > movement.peak_rate:
        movement.peak_rate = rate
    if movement.half and rate and not change.is_of_one_row:
        asked = rate * max(math.sqrt(movement.elements), norm or 0)
        movement.leaps += change.step > _LEAP * asked
    if change.step != 0:
        movement.moved = True
        movement.still.note(False, row.step, row.time)
    elif norm and (change.is_sure or rate == 0):
        movement.still.note(True, row.step, row.time)
        return True
    return False
