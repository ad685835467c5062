"""Which backward passes are probed."""

from __future__ import annotations

from collections.abc import Callable

from graphscope._record.events import Backward

# After how many updates to look again, while there is doubt. The last two outlast a warm-up.
_LATER_ROUNDS = (1, 2, 4, 16)
_MAX_PROBED = 16


class Schedule:
    """Probes in rounds: each loss once, until one comes up again. `Structure` asks it."""

    def __init__(self, inspect_all_ops: Callable[[], None]) -> None:
        self.is_open = True  # forward passes are being noted
        self.in_doubt = False  # a probe wants another round
        self.probed = 0
        self._inspect_all_ops = inspect_all_ops
        self._later = list(_LATER_ROUNDS)
        self._losses: set[tuple[object, ...]] = set()

    def takes(self, backward: Backward) -> bool:
        if not self.is_open:
            return False
        loss = backward.site, backward.root.leaves
        self.is_open = loss not in self._losses and self.probed < _MAX_PROBED
        self._losses.add(loss)
        self.probed += self.is_open
        return self.is_open

    def before_forward(self) -> None:
        if self.is_open:
            self._inspect_all_ops()

    def updated(self, updates: int) -> None:
        if self.in_doubt and self._later and updates >= self._later[0]:
            del self._later[0]
            self.is_open, self.in_doubt = True, False
            self._losses.clear()
            self.before_forward()
