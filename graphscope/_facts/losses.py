"""What the loss functions were handed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Op, Shape
from graphscope._facts.incidents import Incident
from graphscope._facts.operations import _names
from graphscope._facts.places import Site

TAKES_LOGITS = _names("cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
TAKES_LOGS = _names("nll_loss kl_div ctc_loss")
COMPARES = _names("mse_loss l1_loss smooth_l1_loss huber_loss")  # element by element
LOSSES = TAKES_LOGITS | TAKES_LOGS | COMPARES | {"binary_cross_entropy"}

# The same numbers, in another shape or type.
RESHAPES = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze squeeze_ unsqueeze unsqueeze_ permute
    transpose t T mT movedim swapaxes contiguous clone to float double half bfloat16 type type_as
    cpu cuda detach data
""")
# Some of the same numbers, or averages of them: probabilities stay probabilities.
SELECTS = RESHAPES | _names("""
    getitem index_select masked_select narrow select chunk split unbind cat concat stack vstack
    expand repeat clamp clamp_ clip clamp_min dropout dropout1d dropout2d dropout3d mean
    interpolate avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d pack_padded_sequence
    setitem copy_ gather masked_fill pad
""")
ARITHMETIC = _names("add add_ sub sub_ rsub mul mul_ div div_ rdiv neg sum mean nanmean")
LOGARITHMS = _names("log log_ log1p log_softmax log_sigmoid logsumexp logaddexp logcumsumexp")
ELEMENTWISE = _names("""
    add add_ sub sub_ rsub subtract mul mul_ multiply div div_ rdiv true_divide neg abs pow pow_
    square sqrt exp log log1p cosh tanh softplus log_sigmoid relu clamp clamp_min clip where min max
    minimum maximum lt le gt ge sign
""")


class Values(NamedTuple):
    """The range of a tensor, and the sums over the classes of its first sample."""

    low: float
    high: float
    total: float
    total_of_exps: float


@dataclass(eq=False, slots=True)
class LossCall:
    """What one loss function was given, the last time that it was measured."""

    times: int = 0
    input: Values | None = None
    target: Values | None = None  # of `kl_div` alone
    log_target: bool = False


@dataclass
class LossFacts:
    """The detector `LossInputs` writes it."""

    # By the call's site, and that of the operation that made its input.
    calls: dict[tuple[Site | None, Site | None], LossCall] = field(default_factory=dict)
    # Shapes that were crossed off the graph, or by a distribution's `broadcast_tensors`.
    crossed: dict[Site, tuple[Shape, Shape]] = field(default_factory=dict)


@dataclass(frozen=True)
class NotProbabilities(Incident):
    """`binary_cross_entropy` ended the program, as its input was outside 0 to 1."""

    source: Op | None = field(compare=False)


def are_crossed(first: Shape, second: Shape) -> bool:
    """Whether they would match but for an axis of size 1, for want of which they multiply."""
    sizes = [[size for size in shape if size != 1] for shape in (first, second)]
    if len(first) == len(second) or sizes[0] != sizes[1] or not sizes[0] or 0 in sizes[0]:
        return False
    short, long = sorted((tuple(first), tuple(second)), key=len)
    return long != (1,) * (len(long) - len(short)) + short
