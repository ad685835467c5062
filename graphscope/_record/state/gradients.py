"""What is in each leaf's `.grad`, and what becomes of it."""

from __future__ import annotations

from graphscope._facts.flow import Mask
from graphscope._facts.gradients import Accumulation, Clip, GradFacts, Tally, Use
from graphscope._facts.places import Site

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
        self.last_clear: Site | None = None
        self._facts = facts

    def hold(self, mask: Mask) -> None:
        self._facts.held |= mask

    def fill(self, accumulation: Accumulation, *, scaled: bool = False) -> None:
        filled = accumulation.filled
        self.stale |= self.spent & filled
        self.present |= filled
        self.fresh |= filled
        self.inspected &= ~filled
        self.scaled = self.scaled | filled if scaled else self.scaled & ~filled
        self._facts.ever_filled |= filled
        self._facts.last_backward = accumulation.backward
        self._keep(accumulation)

    def read(self, mask: Mask) -> None:
        self.inspected |= mask
        self._facts.ever_read |= mask & self.fresh
        self._use(mask)

    def clear(self, mask: Mask, site: Site, *, to_none: bool) -> None:
        self._use(mask & self.stepping)  # a closure clears what the optimizer has just read
        if to_none:
            self.present &= ~mask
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
        """These leaves are gone, and new ones have their records."""
        self.present &= ~mask
        self._reset(mask)
        for each in self._facts.open:
            each.gone |= mask

    def edit(self, mask: Mask) -> None:
        """The program changed the gradient by hand, so it knows what is in there."""
        self.scaled &= ~mask
        self.spent &= ~mask

    def unscale(self, mask: Mask) -> None:
        self.scaled &= ~mask
        self._use(mask)

    def clip(self, mask: Mask, site: Site) -> None:
        clip = self._facts.clips.setdefault(site, Clip())
        clip.mask |= mask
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
        self._use(mask)
        self.stepping &= ~mask
        applied = self.fresh & mask
        self._reset(mask)
        self.spent |= applied
        self._facts.ever_stepped |= applied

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
