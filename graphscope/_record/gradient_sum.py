"""The gradient of one value, summed over the backward passes that reach it."""

from __future__ import annotations

from msgspec import Struct
from torch import Tensor

from graphscope._record.intercept import compat, norms


class GradientSum(Struct, eq=False):
    """Lives in a hook on the value's node, and holds a copy only while the graph is retained."""

    _earlier: Tensor | None = None
    _is_first: bool = True

    def add(self, gradient: Tensor, *, is_retained: bool) -> Tensor | None:
        """Return the sum so far, or None if it is unknown.

        It is unknown if a pass goes through a graph that an earlier one has freed, which torch
        allows for operations that save no tensor.
        """
        earlier, is_first = self._earlier, self._is_first
        self._earlier, self._is_first = None, False
        if is_first and not is_retained:
            return gradient
        if not is_first and earlier is None:
            return None
        with compat.no_dispatch():
            if norms.values_of(gradient) is None:
                return None
            total = gradient.detach().clone() if earlier is None else earlier + gradient.detach()
        self._earlier = total if is_retained else None
        return total
