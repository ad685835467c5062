"""What is in each leaf's `.grad`, and what becomes of it."""

from __future__ import annotations

from typing import NamedTuple

from graphscope._facts.flow import BEFORE_THE_TRACE, LeafSet
from graphscope._facts.places import Site
from graphscope._facts.training import Accumulation, Clip, GradFacts, Tally, Use
from graphscope._record.intercept.norms import DeferredScalar

MAX_OPEN = 16


class _Wipe(NamedTuple):
    """The gradients that a line last cleared before anything had used them."""

    leaves: LeafSet
    is_new: bool  # since their last update


class GradState:
    """Sets of leaves, by the state of their `.grad`. Observers tell it what is done."""

    def __init__(self, facts: GradFacts) -> None:
        self.present: LeafSet = 0  # `.grad` is not None
        self.unapplied: LeafSet = 0  # filled since it was last applied or cleared
        self.applied: LeafSet = 0  # applied, and not cleared since
        self.accumulated_after_step: LeafSet = 0  # filled on top of what was spent
        self.scaled: LeafSet = 0  # still multiplied by a GradScaler's factor
        self.inspected: LeafSet = 0  # read since it was filled
        self.stepping: LeafSet = 0  # held by an optimizer whose step has begun
        self.unscaled: LeafSet = 0  # by a GradScaler, which has yet to step or skip
        self.hooked: LeafSet = 0  # behind a hook of the program's on a value of this forward pass
        self.hooked_leaves: LeafSet = 0
        self.last_scaled = BEFORE_THE_TRACE  # when a GradScaler last multiplied a loss
        self.scale: DeferredScalar = None
        self.last_clear: Site | None = None
        self.mishaps = 0  # times that gradients were lost, or were used when they were not fit
        self._wipes: dict[Site, _Wipe] = {}
        self._applications = 0
        self._facts = facts

    def hold(self, mask: LeafSet) -> None:
        self._facts.held |= mask

    def hook(self, index: int, site: Site) -> None:
        self.hooked_leaves |= 1 << index
        self._facts.hooks[index] = site

    def fill(self, accumulation: Accumulation, *, scaled: bool = False) -> None:
        filled = accumulation.filled
        self.accumulated_after_step |= self.applied & filled
        self.present |= filled
        self.unapplied |= filled
        self.inspected &= ~filled
        self.scaled = self.scaled | filled if scaled else self.scaled & ~filled
        self._facts.ever_filled |= filled
        self._facts.last_backward = accumulation.backward
        accumulation.hooked = bool(filled & (self.hooked | self.hooked_leaves))
        self.hooked &= ~filled
        self._keep(accumulation)

    def read(self, mask: LeafSet) -> None:
        self.inspected |= mask
        self._facts.ever_read |= mask & self.unapplied
        self._use(mask)

    def clear(self, mask: LeafSet, site: Site, *, to_none: bool) -> None:
        self._use(mask & self.stepping)  # a closure clears what the optimizer has just read
        if to_none:
            self.present &= ~mask
        else:
            self._facts.ever_zeroed |= mask
        self.last_clear = site
        self._reset(mask)
        for each in self._facts.open:
            if each.remaining & mask & self._facts.held:
                each.cleared_at = each.cleared_at or site
                if not each.used:
                    self.mishaps += 1
                    self._wipes[site] = _Wipe(each.remaining & mask & self._facts.held, is_new=True)
            each.gone |= mask

    def assign(self, mask: LeafSet) -> None:
        """The program put a gradient of its own making there."""
        self.inherit(mask)
        self._facts.ever_assigned |= mask
        self.edit(mask)

    def inherit(self, mask: LeafSet) -> None:
        """The gradient was there before anyone looked."""
        self.present |= mask
        self.unapplied |= mask

    def forget(self, mask: LeafSet) -> None:
        """What was in `.grad` is gone, and not by being cleared."""
        self.present &= ~mask
        self._reset(mask)
        for each in self._facts.open:
            each.gone |= mask

    def edit(self, mask: LeafSet) -> None:
        """The program changed the gradient by hand, so it knows what is in there."""
        self.scaled &= ~mask
        self.applied &= ~mask

    def unscale(self, mask: LeafSet) -> None:
        self.unscaled |= mask & self.unapplied
        self.scaled &= ~mask
        self._use(mask)

    def clip(self, mask: LeafSet, site: Site) -> None:
        clip = self._facts.clips.setdefault(site, Clip())
        self.inspected |= mask  # the call returns their norm, by which a loop may skip its update
        clip.leaves |= mask
        clip.given_nothing = 0 if mask else clip.given_nothing + (clip.turn != self._applications)
        clip.turn = self._applications
        clip.effective |= bool(mask & self.unapplied)
        clip.after_step |= bool(mask & self.applied)
        if mask & self.scaled:
            self._tally(self._facts.clipped_scaled, site, self.scaled)
            self.scaled = 0  # once for the call, not for each leaf

    def begin_step(self, mask: LeafSet) -> None:
        self.stepping |= mask

    def used_in_step(self, mask: LeafSet) -> None:
        """An optimizer has read these. If it calls its closure again, that must clear them."""
        self.applied |= mask & self.unapplied

    def apply(self, mask: LeafSet, site: Site) -> None:
        self._tally(self._facts.applied_again, site, self.accumulated_after_step & mask)
        for use, tally in self._facts.applied_again.items():
            if use.site == site and tally.leaves & mask:
                tally.in_a_row = tally.in_a_row + 1 if self.accumulated_after_step & mask else 0
        self._tally(self._facts.applied_scaled, site, self.scaled & mask)
        self._applications += 1
        self._note_leftovers(mask, site)
        self._count_wipes(mask)
        self._use(mask)
        self.stepping &= ~mask
        self.unscaled &= ~mask
        applied = self.unapplied & mask
        self._reset(mask)
        self.applied |= applied
        self._facts.ever_stepped |= applied

    def skip(self, mask: LeafSet) -> None:
        """A GradScaler has found an overflow in these, and has left their update out."""
        self._facts.ever_read |= mask
        self._use(mask)
        self.stepping &= ~mask
        self.unscaled &= ~mask
        self.scaled &= ~mask

    def pause(self) -> None:
        """Whatever is in `.grad` now may be applied unseen."""
        self._use(-1)
        self.forget(-1)

    def unrecorded(self, applied: LeafSet) -> None:
        self._facts.ever_filled |= applied
        self._facts.ever_stepped |= applied
        self._facts.unrecorded |= applied

    def resume(self, present: LeafSet, unapplied: LeafSet, applied: LeafSet) -> None:
        self.present, self.unapplied, self.applied = present, present & unapplied, present & applied

    def _note_leftovers(self, mask: LeafSet, site: Site) -> None:
        waiting = [each for each in self._facts.open if each.remaining & mask & ~each.used]
        for each in waiting[:-1]:
            if each.applied and each.loss != waiting[-1].loss:
                left = each.remaining & mask & ~each.used & waiting[-1].filled
                if left:
                    use = Use(site, each.backward)
                    self._facts.applied_with_leftovers.setdefault(use, Tally()).add(left)
                    self.mishaps += 1
        for each in waiting:
            each.applied |= each.remaining & mask

    def _count_wipes(self, mask: LeafSet) -> None:
        """One leaf stands for those that a line clears, which several optimizers may hold."""
        in_a_row = self._facts.wiped_in_a_row
        for site, (leaves, is_new) in self._wipes.items():
            if leaves & -leaves & mask:
                in_a_row[site] = in_a_row[site] + 1 if is_new else 0
                self._wipes[site] = _Wipe(leaves, is_new=False)

    def _tally(self, table: dict[Use, Tally], site: Site, mask: LeafSet) -> None:
        if mask:
            table.setdefault(Use(site, self._facts.last_backward), Tally()).add(mask)
            self.mishaps += 1

    def _use(self, mask: LeafSet) -> None:
        for each in self._facts.open if mask else ():
            each.used |= each.remaining & mask

    def _reset(self, mask: LeafSet) -> None:
        self.unapplied &= ~mask
        self.applied &= ~mask
        self.accumulated_after_step &= ~mask
        self.scaled &= ~mask

    def _keep(self, new: Accumulation) -> None:
        facts = self._facts
        last = facts.open[-1] if facts.open else None
        if last and last.backward == new.backward and not (last.used or last.gone):
            last.filled |= new.filled
            last.terms |= new.terms
            last.hooked |= new.hooked
            last.count += 1
            return
        still_open = []
        for age, earlier in enumerate(reversed(facts.open)):
            finished = earlier.used and not earlier.remaining & facts.held
            if not finished and earlier.remaining and age < MAX_OPEN:
                still_open.append(earlier)
            elif earlier.terms or not earlier.used:  # the others would only grow the record
                facts.closed[earlier.outcome(facts.held)] += earlier.count
        facts.open = [*reversed(still_open), new]
