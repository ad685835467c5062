"""What is in each leaf's `.grad`, and what becomes of it."""

from __future__ import annotations

from graphscope._facts.flow import BEFORE_THE_TRACE, Mask
from graphscope._facts.gradients import Accumulation, Clip, GradFacts, Tally, Use
from graphscope._facts.places import Site
from graphscope._record.intercept.norms import Reading

MAX_OPEN = 16


class GradState:
    """Sets of leaves, by the state of their `.grad`. Observers tell it what is done."""

    def __init__(self, facts: GradFacts) -> None:
        self.present: Mask = 0  # `.grad` is not None
        self.fresh: Mask = 0  # filled since it was last applied or cleared
        self.spent: Mask = 0  # applied, and not cleared since
        self.stale: Mask = 0  # filled on top of what was spent
        self.scaled: Mask = 0  # still multiplied by a GradScaler's factor
        self.inspected: Mask = 0  # read since it was filled
        self.stepping: Mask = 0  # held by an optimizer whose step has begun
        self.unscaled: Mask = 0  # by a GradScaler, which has yet to step or skip
        self.hooked: Mask = 0  # behind a hook of the program's on a value of this forward pass
        self.hooked_leaves: Mask = 0
        self.last_scaled = BEFORE_THE_TRACE  # when a GradScaler last multiplied a loss
        self.scale: Reading = None
        self.last_clear: Site | None = None
        self._applications = 0
        self._facts = facts

    def hold(self, mask: Mask) -> None:
        self._facts.held |= mask

    def hook(self, index: int, site: Site) -> None:
        self.hooked_leaves |= 1 << index
        self._facts.hooks[index] = site

    def fill(self, accumulation: Accumulation, *, scaled: bool = False) -> None:
        filled = accumulation.filled
        self.stale |= self.spent & filled
        self.present |= filled
        self.fresh |= filled
        self.inspected &= ~filled
        self.scaled = self.scaled | filled if scaled else self.scaled & ~filled
        self._facts.ever_filled |= filled
        self._facts.last_backward = accumulation.backward
        accumulation.hooked = bool(filled & (self.hooked | self.hooked_leaves))
        self.hooked &= ~filled
        self._keep(accumulation)

    def read(self, mask: Mask) -> None:
        self.inspected |= mask
        self._facts.ever_read |= mask & self.fresh
        self._use(mask)

    def clear(self, mask: Mask, site: Site, *, to_none: bool) -> None:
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
            each.gone |= mask

    def assign(self, mask: Mask) -> None:
        """The program put a gradient of its own making there."""
        self.inherit(mask)
        self._facts.ever_assigned |= mask
        self.edit(mask)

    def inherit(self, mask: Mask) -> None:
        """The gradient was there before anyone looked."""
        self.present |= mask
        self.fresh |= mask

    def forget(self, mask: Mask) -> None:
        """What was in `.grad` is gone, and not by being cleared."""
        self.present &= ~mask
        self._reset(mask)
        for each in self._facts.open:
            each.gone |= mask

    def edit(self, mask: Mask) -> None:
        """The program changed the gradient by hand, so it knows what is in there."""
        self.scaled &= ~mask
        self.spent &= ~mask

    def unscale(self, mask: Mask) -> None:
        self.unscaled |= mask & self.fresh
        self.scaled &= ~mask
        self._use(mask)

    def clip(self, mask: Mask, site: Site) -> None:
        clip = self._facts.clips.setdefault(site, Clip())
        clip.mask |= mask
        clip.given_nothing = 0 if mask else clip.given_nothing + (clip.turn != self._applications)
        clip.turn = self._applications
        clip.effective |= bool(mask & self.fresh)
        clip.after_step |= bool(mask & self.spent)
        if mask & self.scaled:
            self._tally(self._facts.clipped_scaled, site, self.scaled)
            self.scaled = 0  # once for the call, not for each leaf

    def begin_step(self, mask: Mask) -> None:
        self.stepping |= mask

    def apply(self, mask: Mask, site: Site) -> None:
        self._tally(self._facts.applied_again, site, self.stale & mask)
        self._tally(self._facts.applied_scaled, site, self.scaled & mask)
        self._applications += 1
        self._note_leftovers(mask, site)
        self._use(mask)
        self.stepping &= ~mask
        self.unscaled &= ~mask
        applied = self.fresh & mask
        self._reset(mask)
        self.spent |= applied
        self._facts.ever_stepped |= applied

    def skip(self, mask: Mask) -> None:
        """A GradScaler has found an overflow in these, and has left their update out."""
        self._use(mask)
        self.stepping &= ~mask
        self.unscaled &= ~mask
        self.scaled &= ~mask

    def lose_sight(self) -> None:
        """Whatever is in `.grad` now may be applied unseen."""
        self._use(-1)
        self.forget(-1)

    def skimmed(self, applied: Mask) -> None:
        self._facts.ever_filled |= applied
        self._facts.ever_stepped |= applied
        self._facts.skimmed |= applied

    def regain_sight(self, present: Mask, applied: Mask) -> None:
        self.present, self.fresh, self.spent = present, present & ~applied, present & applied

    def _note_leftovers(self, mask: Mask, site: Site) -> None:
        waiting = [each for each in self._facts.open if each.remaining & mask & ~each.used]
        for each in waiting[:-1]:
            if each.applied and each.loss != waiting[-1].loss:
                left = each.remaining & mask & ~each.used & waiting[-1].filled
                if left:
                    use = Use(site, each.backward)
                    self._facts.applied_with_leftovers.setdefault(use, Tally()).add(left)
        for each in waiting:
            each.applied |= each.remaining & mask

    def _tally(self, table: dict[Use, Tally], site: Site, mask: Mask) -> None:
        if mask:
            table.setdefault(Use(site, self._facts.last_backward), Tally()).add(mask)

    def _use(self, mask: Mask) -> None:
        for each in self._facts.open if mask else ():
            each.used |= each.remaining & mask

    def _reset(self, mask: Mask) -> None:
        self.fresh &= ~mask
        self.spent &= ~mask
        self.stale &= ~mask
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
