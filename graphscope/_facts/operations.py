"""What is known of torch's operations: one row for each, with its aliases and its traits.

A trait may sharpen the blame or choose the words. Whether a gradient arrives is always measured.
"""

from __future__ import annotations


def named(text: str) -> frozenset[str]:
    """These operations and their in-place twins, for a list that has only one reader."""
    return frozenset(name + ending for name in text.split() for ending in ("", "_"))


class Trait(set[str]):
    """The names of the operations whose rows have this trait, or one that implies it."""

    def __init__(self, *implied: Trait) -> None:
        self._implied = implied

    def give_to(self, name: str) -> None:
        self.update(named(name))
        for trait in self._implied:
            trait.give_to(name)


# Moving numbers about
JOINS = Trait()  # written across a batch, it is meant to bring the samples together
SPREADS = Trait(JOINS)  # it can hand a pooled value back to each row that it was pooled from
LINEAR = Trait()  # a step on the way from scalars to their weighted sum
SELECTS = Trait()  # some of the same numbers, or averages: probabilities stay probabilities
SAME_NUMBERS = Trait(SELECTS, LINEAR)  # in another shape or type
REGROUPS = Trait(SAME_NUMBERS)  # and in the same order
SLICES = Trait(SELECTS)  # a view of a part, or of one part many times
PICKS = Trait(SELECTS)  # by a position
STACKS = Trait(SELECTS, LINEAR, SPREADS)
CONVERTS = Trait()  # to another dtype or device
SHARES_MEMORY = Trait()  # with an array outside torch
MASKS = Trait()  # it can let some elements through, and stop the others
DROPOUTS = Trait(SELECTS, MASKS)

# Arithmetic
ARITHMETIC = Trait()
SUMS = Trait()  # its operands are addends, or are about to be
ADDS = Trait(SUMS, ARITHMETIC, LINEAR, SPREADS)
MULTIPLIES = Trait(ARITHMETIC, LINEAR, SPREADS, MASKS)
DIVIDES = Trait(ARITHMETIC, LINEAR, SPREADS)
NEGATES = Trait(ARITHMETIC, LINEAR)
ERRORS = Trait()  # of a difference, whose mean is then a score
PRODUCTS = Trait(JOINS)
REDUCES = Trait()
POOLS = Trait(REDUCES)  # into a statistic of all the elements

# Activations and layers
GATES = Trait()  # its slope is zero, or nearly, over a part of its range
SATURATES, BOUNDS, RECTIFIES = Trait(GATES), Trait(GATES), Trait(GATES)
LOGARITHMS = Trait()
GIVES_PROBABILITIES, GIVES_LOG_PROBABILITIES = Trait(), Trait(LOGARITHMS)
NORMALISES_ROWS = Trait()
KEEPS_STATISTICS = Trait()  # running ones, which it writes in place
RENORMALISES = Trait()  # its weight, in place, under max_norm
SEQUENCE_LAYERS = Trait()
RECURRENT = Trait(SEQUENCE_LAYERS)
ATTENDS = Trait()

# Losses
LOSSES = Trait()  # it compares an output with its target
TAKES_LOGITS, TAKES_LOG_PROBABILITIES = Trait(LOSSES), Trait(LOSSES)
DISTANCES = Trait(LOSSES)  # element by element

EXPLICIT_CUTS = named("detach data tensor as_tensor asarray new_tensor deepcopy")
FUSED_ATTENTION = "scaled_dot_product_attention"
ATTENTION_LAYER = "multi_head_attention_forward"

# Operations that are alike share a row, and none stands in two. `name=alias` gives another name
# under which torch offers it. A row holds for the in-place twin too.
ROWS: dict[str, list[Trait]] = {
    "view view_as reshape reshape_as flatten unflatten ravel": [REGROUPS],
    "contiguous clone cpu detach data movedim=moveaxis": [SAME_NUMBERS],
    "squeeze unsqueeze permute t T mT transpose=swapaxes=swapdims": [SAME_NUMBERS, JOINS],
    "to type type_as cuda float double half bfloat16": [SAME_NUMBERS, CONVERTS],
    "long int short char byte bool": [CONVERTS],
    "numpy array dlpack": [SHARES_MEMORY],
    "getitem": [SLICES, PICKS, JOINS, MASKS],
    "select": [SLICES, PICKS],
    "narrow": [SLICES, PICKS, JOINS],
    "gather": [PICKS, JOINS, MASKS],
    "chunk split unbind": [SLICES, JOINS],
    "expand expand_as": [SLICES, SPREADS],
    "index_select": [SELECTS, JOINS, MASKS],
    "masked_fill": [SELECTS, MASKS],
    "masked_select setitem pack_padded_sequence": [SELECTS, JOINS],
    "repeat": [SELECTS, SPREADS],
    "copy pad interpolate avg_pool1d avg_pool2d avg_pool3d": [SELECTS],
    "adaptive_avg_pool1d": [SELECTS, REDUCES],
    "adaptive_avg_pool2d adaptive_avg_pool3d": [SELECTS],
    "stack": [STACKS, SUMS],
    "cat=concat=concatenate hstack vstack=row_stack dstack column_stack": [STACKS],
    "repeat_interleave tile broadcast_to broadcast_tensors addcmul": [SPREADS],
    "where": [SPREADS, MASKS],
    "take_along_dim index_add index_put index_copy index_reduce scatter scatter_add": [JOINS],
    "scatter_reduce masked_scatter roll flip sort topk diagonal=linalg_diagonal lerp": [JOINS],
    "sparse_mm spmm mv conv1d conv2d conv3d pad_packed_sequence": [JOINS],
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout": [DROPOUTS],
    "add sub=subtract rsub": [ADDS],
    "mul=multiply": [MULTIPLIES],
    "div=divide=true_divide=truediv": [DIVIDES],
    "rdiv": [ARITHMETIC, SPREADS],
    "neg=negative": [NEGATES],
    "pow square abs=absolute": [ERRORS],
    "matmul=linalg_matmul rmatmul mm bmm addmm baddbmm einsum linear": [PRODUCTS],
    "cdist cosine_similarity": [PRODUCTS],
    "sum": [POOLS, ARITHMETIC, LINEAR],
    "mean": [POOLS, ARITHMETIC, LINEAR, SELECTS],
    "nanmean": [POOLS, ARITHMETIC],
    "std var var_mean std_mean norm linalg_norm linalg_vector_norm": [POOLS],
    "amax amin median": [REDUCES],
    "max min": [REDUCES, BOUNDS],
    "logsumexp": [REDUCES, LOGARITHMS],
    "clamp=clip clamp_min clamp_max": [BOUNDS, SELECTS],
    "hardtanh relu6 minimum maximum fmin fmax": [BOUNDS],
    "tanh hardsigmoid exp softplus erf": [SATURATES],
    "relu threshold hardshrink softshrink gelu silu elu hardswish": [RECTIFIES],
    "sigmoid=expit": [GIVES_PROBABILITIES, SATURATES],
    "softmax": [GIVES_PROBABILITIES, NORMALISES_ROWS, ATTENDS],
    "softmin": [GIVES_PROBABILITIES, NORMALISES_ROWS],
    "log_softmax": [GIVES_LOG_PROBABILITIES, NORMALISES_ROWS],
    "log_sigmoid": [GIVES_LOG_PROBABILITIES],
    "log log1p logaddexp logcumsumexp": [LOGARITHMS],
    "gumbel_softmax normalize layer_norm rms_norm": [NORMALISES_ROWS],
    "batch_norm instance_norm fused_moving_avg_obs_fake_quant": [KEEPS_STATISTICS],
    "embedding": [RENORMALISES, JOINS],
    "embedding_bag": [RENORMALISES],
    "lstm gru rnn_tanh rnn_relu": [RECURRENT],
    ATTENTION_LAYER: [SEQUENCE_LAYERS, ATTENDS],
    FUSED_ATTENTION: [ATTENDS],
    "cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss": [TAKES_LOGITS],
    "nll_loss kl_div ctc_loss": [TAKES_LOG_PROBABILITIES],
    "mse_loss l1_loss smooth_l1_loss huber_loss": [DISTANCES],
    "linear_cross_entropy binary_cross_entropy poisson_nll_loss gaussian_nll_loss": [LOSSES],
    "soft_margin_loss multi_margin_loss hinge_embedding_loss": [LOSSES],
    # These have other names, and no trait.
    "gt=greater ge=greater_equal lt=less le=less_equal ne=not_equal trunc=fix": [],
    "acos=arccos asin=arcsin atan=arctan atan2=arctan2 acosh=arccosh asinh=arcsinh": [],
    "atanh=arctanh floor_divide=floordiv linalg_inv=inverse": [],
}
_ALIASES: dict[str, str] = {}
for _row, _traits in ROWS.items():
    for _name, *_others in (each.split("=") for each in _row.split()):
        _ALIASES |= dict.fromkeys(_others, _name)
        for _trait in _traits:
            _trait.give_to(_name)


def canonical(name: str) -> str:
    """The one name of an operation, however it was spelt. In place, it keeps its underscore."""
    stem = name.removeprefix("special_").removesuffix("_")
    return _ALIASES.get(stem, stem) + "_" * name.endswith("_")


# By the name of the node: where a backward can make a NaN or an infinity.
SINGULAR_NODES = frozenset(
    """
    Sqrt Rsqrt Log Log2 Log10 Log1P Logit Div Reciprocal Pow Exp Expm1 Acos Asin Acosh Atanh Atan2
    Tan Cosh Sinh Angle Hypot Norm LinalgVectorNorm Std StdMean Var Softmax LogSoftmax Logsumexp
    Logcumsumexp Xlogy Cdist Pdist Dist EuclideanDist Lgamma Digamma Erfinv Prod Cumprod CtcLoss
    LinalgEigh LinalgEig LinalgSvd LinalgCholeskyEx LinalgInvEx LinalgSolveEx LinalgDet LinalgQr
    LinalgSlogdet WeightNormInterface CudnnCtcLoss MiopenCtcLoss
    """.split()  # noqa: SIM905
)
