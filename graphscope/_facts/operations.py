"""The classes of torch's operations that several modules ask for. Each operation has one name."""

from __future__ import annotations

_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "inverse": "linalg_inv",
    "less": "lt",
    "less_equal": "le",
    "linalg_diagonal": "diagonal",
    "linalg_matmul": "matmul",
    "moveaxis": "movedim",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "row_stack": "vstack",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
}


def canonical(name: str) -> str:
    """One name for all the spellings of an operation, so that no list needs to repeat them."""
    stem = name.removesuffix("_")
    return _ALIASES.get(stem, stem.removeprefix("special_")) + name[len(stem) :]


def named(text: str) -> frozenset[str]:
    return frozenset(text.split())


SUMS = named("add add_ sub sub_ rsub stack")
REPLACES_VALUE = named("copy_ foreach_copy_")
SHARES_MEMORY = named("numpy array dlpack")
RENORMALISES = named("embedding embedding_bag")  # its weight, in place, under max_norm
# Writes through a view, and foreach operations, hide their nodes' slots. These save only operands,
# which a hook can pack so that torch's own version check still runs.
SAVES_OPERANDS = named("""
    setitem mul_ div_ addcmul_ addcdiv_ addmm_ lerp_ clamp_ masked_fill_ index_put_ index_add_
    index_copy_ scatter_ scatter_add_ foreach_mul foreach_div foreach_addcmul foreach_addcdiv
""")

# By node name: where a backward can make a NaN or an infinity.
SINGULAR = named("""
    Sqrt Rsqrt Log Log2 Log10 Log1P Logit Div Reciprocal Pow Exp Expm1 Acos Asin Acosh Atanh Atan2
    Tan Cosh Sinh Angle Hypot Norm LinalgVectorNorm Std StdMean Var Softmax LogSoftmax Logsumexp
    Logcumsumexp Xlogy Cdist Pdist Dist EuclideanDist Lgamma Digamma Erfinv Prod Cumprod CtcLoss
    LinalgEigh LinalgEig LinalgSvd LinalgCholeskyEx LinalgInvEx LinalgSolveEx LinalgDet LinalgQr
    LinalgSlogdet WeightNormInterface CudnnCtcLoss MiopenCtcLoss
""")
# By the operation's name. These give -inf where their input is masked with it, and that is meant.
KEEPS_MASK = named("log_softmax")
SATURATES = named("sigmoid tanh hardsigmoid exp softplus erf")
BOUNDS = named("clamp clamp_min clamp_max hardtanh relu6 min max minimum maximum fmin fmax")
RECTIFIES = named("relu threshold hardshrink softshrink gelu silu elu hardswish")
GATES = SATURATES | BOUNDS | RECTIFIES
MASKS = named("mul where masked_fill getitem gather index_select dropout")


# train() and eval()

DROPOUTS = named("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
FUSED_ATTENTION = "scaled_dot_product_attention"
ERRORS = named("pow square abs")  # their mean is a score


# The terms of a loss

# The operations by which scalars become a weighted sum. A sum gives the sign of each operand.
SIGNS = {
    "add": (1, 1),
    "add_": (1, 1),
    "sub": (1, -1),
    "sub_": (1, -1),
    "rsub": (-1, 1),
}
STACKS = frozenset({"stack", "cat", "hstack"})
MULTIPLIES = frozenset({"mul", "mul_"})
DIVIDES = frozenset({"div", "div_", "truediv"})
NEGATES = frozenset({"neg", "neg_"})
KEEPS_TERM = named("""
    sum mean to float double type type_as view reshape flatten squeeze unsqueeze clone contiguous
    cpu cuda
""")


LINEAR = KEEPS_TERM | STACKS | MULTIPLIES | DIVIDES | NEGATES | SIGNS.keys()

# What goes into a loss

TAKES_LOGITS = named("cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
TAKES_LOGS = named("nll_loss kl_div ctc_loss")
DISTANCES = named("mse_loss l1_loss smooth_l1_loss huber_loss")  # element by element
# The same numbers, in another shape or type.
SAME_NUMBERS = named("""
    view view_as reshape reshape_as flatten unflatten squeeze squeeze_ unsqueeze unsqueeze_ permute
    ravel transpose t T mT movedim contiguous clone to float double half bfloat16 type type_as
    cpu cuda detach data
""")
# Some of the same numbers, or averages of them: probabilities stay probabilities.
SELECTS = SAME_NUMBERS | named("""
    getitem index_select masked_select narrow select chunk split unbind cat stack vstack
    expand repeat clamp clamp_ clamp_min dropout dropout1d dropout2d dropout3d mean
    interpolate avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d pack_padded_sequence
    setitem copy_ gather masked_fill pad hstack expand_as avg_pool3d adaptive_avg_pool3d
""")
ARITHMETIC = named("add add_ sub sub_ rsub mul mul_ div div_ rdiv neg sum mean nanmean")
LOGARITHMS = named("log log_ log1p log_softmax log_sigmoid logsumexp logaddexp logcumsumexp")


# Results that are dropped

# These read as if they changed their operand, and have no twin with an underscore that does.
CONVERSIONS = named("to cuda half float double bfloat16 long int bool byte type type_as")
KEEPS_ORDER = named("view view_as reshape reshape_as flatten expand repeat squeeze")
KEEPS_STATISTICS = named("batch_norm instance_norm fused_moving_avg_obs_fake_quant")
PROBABILITIES = named("softmax log_softmax sigmoid")


# Probing

# Where an output meets its target: in one of torch's losses, or in one that is written out.
LOSSES = named("""
    linear_cross_entropy
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits kl_div poisson_nll_loss gaussian_nll_loss soft_margin_loss
    multi_margin_loss multilabel_soft_margin_loss hinge_embedding_loss ctc_loss
""")
RECURRENT = named("lstm gru rnn_tanh rnn_relu")
ATTENTION_LAYER = "multi_head_attention_forward"
SEQUENCE_LAYERS = RECURRENT | {ATTENTION_LAYER}
ATTENDS = named("scaled_dot_product_attention softmax") | {ATTENTION_LAYER}
REGROUPS = named("view reshape view_as reshape_as flatten unflatten")
NORMALISES_ROWS = named("softmax log_softmax softmin gumbel_softmax normalize layer_norm rms_norm")
POOLS = named("mean nanmean sum std var var_mean std_mean norm linalg_norm linalg_vector_norm")
REDUCTIONS = POOLS | named("max min amax amin median logsumexp adaptive_avg_pool1d")
PRODUCTS = named("matmul rmatmul mm bmm addmm baddbmm einsum linear cdist cosine_similarity")
# They hand a pooled value back to each of the rows that it was pooled from.
SPREADS = named("""
    add add_ sub sub_ rsub mul mul_ div div_ rdiv truediv addcmul where expand expand_as
    repeat repeat_interleave tile broadcast_to broadcast_tensors cat stack
""")
# Whoever writes one of these across the batch means to bring samples together.
JOINS = (PRODUCTS | SPREADS) | named("""
    getitem setitem gather take_along_dim index_select index_add index_add_ index_put index_put_
    index_copy index_copy_ index_reduce index_reduce_ scatter scatter_ scatter_add scatter_add_
    scatter_reduce scatter_reduce_ masked_select masked_scatter roll flip sort topk chunk split
    unbind narrow embedding sparse_mm spmm mv lerp conv1d conv2d conv3d
    t T mT transpose permute squeeze unsqueeze diagonal pack_padded_sequence pad_packed_sequence
""")
PICKS = named("getitem select gather narrow")
