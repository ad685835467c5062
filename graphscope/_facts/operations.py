"""The one table of torch's operations, by name.

A list may sharpen the blame or the wording. None decides whether a fault is seen.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Properties that compute something. Every other one is metadata, as are these methods.
COMPUTED = _names("T mT H mH real imag data grad is_leaf")
METADATA = _names("""
    size dim ndimension numel nelement stride storage_offset element_size __len__ __hash__
    is_contiguous is_floating_point is_complex is_inference is_conj get_device data_ptr
    untyped_storage type_name _is_view _has_compatible_shallow_copy_type
""")
# Other names of the same operation, which no list below needs to repeat.
ALIASES = {
    "special_expit": "sigmoid",
    "special_softmax": "softmax",
    "special_log_softmax": "log_softmax",
    "special_logsumexp": "logsumexp",
    "special_log1p": "log1p",
    "special_round": "round",
}
EXPLICIT_CUTS = _names("detach detach_ data tensor as_tensor asarray new_tensor deepcopy")
ESCAPES = _names("item tolist numpy array float int complex dlpack")
CONSTRUCTORS = _names("tensor as_tensor asarray new_tensor full full_like new_full scalar_tensor")
SAMPLERS = _names("normal bernoulli poisson")
SUMS = _names("add add_ sub sub_ rsub subtract stack")
# How a sample meets its own distribution in a log-probability or a straight-through estimator.
SCORES = _names("""
    sub rsub mul where xlogy binary_cross_entropy binary_cross_entropy_with_logits
    gaussian_nll_loss poisson_nll_loss mse_loss l1_loss
""")
KEEPS_SAMPLE = _names("detach data clamp clip stack cat getitem")
REPLACES_VALUE = _names("copy_ foreach_copy_")
INITIALISES = REPLACES_VALUE | _names("zero_ fill_ constant_ normal_ uniform_ kaiming_uniform_")
FILLS = REPLACES_VALUE | _names("add_ foreach_add_")
CLEARS = _names("zero_ foreach_zero_")
CLEARS_BY_ZERO = _names("fill_ mul_ constant_")
SHARES_MEMORY = _names("numpy array dlpack")
COMPARISONS = _names("gt ge lt le eq ne")
CASTS = _names("to type type_as long int short byte bool char")
AUGMENTED = {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/", "pow_": "**"}
RENORMALISES = _names("embedding embedding_bag")  # its weight, in place, under max_norm
# Writes through a view, and foreach operations, hide their nodes' slots. These save only operands,
# which a hook can pack so that torch's own version check still runs.
SAVES_OPERANDS = _names("""
    setitem mul_ div_ addcmul_ addcdiv_ addmm_ lerp_ clamp_ masked_fill_ index_put_ index_add_
    index_copy_ scatter_ scatter_add_ foreach_mul foreach_div foreach_addcmul foreach_addcdiv
""")

# By node name: where a backward can make a NaN or an infinity.
SINGULAR = _names("""
    Sqrt Rsqrt Log Log2 Log10 Log1P Logit Div Reciprocal Pow Exp Expm1 Acos Asin Acosh Atanh Atan2
    Tan Cosh Sinh Angle Hypot Norm LinalgVectorNorm Std StdMean Var Softmax LogSoftmax Logsumexp
    Logcumsumexp Xlogy Cdist Pdist Dist EuclideanDist Lgamma Digamma Erfinv Prod Cumprod CtcLoss
    LinalgEigh LinalgEig LinalgSvd LinalgCholeskyEx LinalgInvEx LinalgSolveEx LinalgDet LinalgQr
    LinalgSlogdet WeightNormInterface CudnnCtcLoss MiopenCtcLoss
""")
# torch makes these nodes by itself: after a write to the base of a view, or in gradcheck.
REBUILT = _names("""
    AsStrided View UnsafeView Select Slice Alias T Transpose Permute Expand Squeeze Unsqueeze
    ReshapeAlias Unbind Split SplitWithSizes Diagonal Unfold ViewAsReal ViewAsComplex CopySlices
    UndefinedGrad
""")
# By the operation's name. These give -inf where their input is masked with it, and that is meant.
KEEPS_MASK = _names("log_softmax")
FLAT = _names("round floor ceil trunc sign sgn floordiv floor_divide fix")
NORMALISES = _names("softmax log_softmax layer_norm group_norm instance_norm batch_norm normalize")
SATURATES = _names("sigmoid tanh hardsigmoid exp softplus erf")
BOUNDS = _names("clamp clip clamp_min clamp_max hardtanh relu6 min max minimum maximum fmin fmax")
HINGES = _names("""
    margin_ranking_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss
    hinge_embedding_loss cosine_embedding_loss
""")
RECTIFIES = _names("relu threshold hardshrink softshrink gelu silu elu hardswish")
GATES = SATURATES | BOUNDS | RECTIFIES
MASKS = _names("mul multiply where masked_fill getitem gather index_select dropout")


# Whose values shape the result: the first tensor's, all but its, or each operand its own result's.
FIRST_OPERAND = _names("to type_as expand_as view_as reshape_as")
LATER_OPERANDS = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new new_zeros new_ones new_empty new_full new_tensor
""")
PAIRED = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")


# train() and eval()

DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
FUSED_ATTENTION = "scaled_dot_product_attention"
DROPS_INSIDE = _names("multi_head_attention_forward lstm gru rnn_tanh rnn_relu")
FAST_PATHS = _names("transformer_encoder_layer_fwd native_multi_head_attention")  # only in eval()
ERRORS = _names("pow square abs")  # their mean is a score


# The terms of a loss

# The operations by which scalars become a weighted sum. A sum gives the sign of each operand.
SIGNS = {
    "add": (1, 1),
    "add_": (1, 1),
    "sub": (1, -1),
    "sub_": (1, -1),
    "subtract": (1, -1),
    "rsub": (-1, 1),
}
STACKS = frozenset({"stack", "cat", "hstack"})
MULTIPLIES = frozenset({"mul", "mul_", "multiply"})
DIVIDES = frozenset({"div", "div_", "truediv", "true_divide", "divide"})
NEGATES = frozenset({"neg", "neg_", "negative"})
KEEPS_TERM = _names("""
    sum mean to float double type type_as view reshape flatten squeeze unsqueeze clone contiguous
    cpu cuda
""")


LINEAR = KEEPS_TERM | STACKS | MULTIPLIES | DIVIDES | NEGATES | SIGNS.keys()

# What goes into a loss

TAKES_LOGITS = _names("cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
TAKES_LOGS = _names("nll_loss kl_div ctc_loss")
DISTANCES = _names("mse_loss l1_loss smooth_l1_loss huber_loss")  # element by element
COMMON_LOSSES = TAKES_LOGITS | TAKES_LOGS | DISTANCES | {"binary_cross_entropy"}
# The same numbers, in another shape or type.
SAME_NUMBERS = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze squeeze_ unsqueeze unsqueeze_ permute
    transpose t T mT movedim swapaxes contiguous clone to float double half bfloat16 type type_as
    cpu cuda detach data
""")
# Some of the same numbers, or averages of them: probabilities stay probabilities.
SELECTS = SAME_NUMBERS | _names("""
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


# Results that are dropped

# These read as if they changed their operand, and have no twin with an underscore that does.
CONVERSIONS = _names("to cuda half float double bfloat16 long int bool byte type type_as")
KEEPS_ORDER = _names("view view_as reshape reshape_as flatten expand repeat squeeze")
CHANGES_SHAPE = KEEPS_ORDER | _names("permute pad interpolate cat")
KEEPS_STATISTICS = _names("batch_norm instance_norm fused_moving_avg_obs_fake_quant")
# As statements, these wait for a device, test an argument, or change no value.
HARMLESS_ALONE = KEEPS_STATISTICS | _names("""
    cpu clone contiguous pin_memory data getitem matmul mm bmm linear conv1d conv2d conv3d
    linalg_cholesky cholesky linalg_inv inverse rand_like randn_like coalesce
""")
RESTRICTS = _names("masked_fill tril triu clamp clip")
PROBABILITIES = _names("softmax log_softmax sigmoid")


# Probing

# Where an output meets its target: in one of torch's losses, or in one that is written out.
LOSSES = _names("""
    linear_cross_entropy
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits kl_div poisson_nll_loss gaussian_nll_loss soft_margin_loss
    multi_margin_loss multilabel_soft_margin_loss hinge_embedding_loss ctc_loss
""")
MEETS_TARGET = _names("sub subtract rsub mul multiply gather")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
ATTENTION_LAYER = "multi_head_attention_forward"
SEQUENCE_LAYERS = RECURRENT | {ATTENTION_LAYER}
ATTENDS = _names("scaled_dot_product_attention softmax") | {ATTENTION_LAYER}
REGROUPS = _names("view reshape view_as reshape_as flatten unflatten")
NORMALISES_ROWS = _names("softmax log_softmax softmin gumbel_softmax normalize layer_norm rms_norm")
POOLS = _names("mean nanmean sum std var var_mean std_mean norm linalg_norm linalg_vector_norm")
REDUCTIONS = POOLS | _names("max min amax amin median logsumexp adaptive_avg_pool1d")
PRODUCTS = _names("matmul rmatmul mm bmm addmm baddbmm einsum linear cdist cosine_similarity")
# They hand a pooled value back to each of the rows that it was pooled from.
SPREADS = _names("""
    add add_ sub sub_ rsub mul mul_ div div_ rdiv truediv true_divide addcmul where expand expand_as
    repeat repeat_interleave tile broadcast_to broadcast_tensors cat concat stack
""")
# Whoever writes one of these across the batch means to bring samples together.
JOINS = (PRODUCTS | SPREADS) | _names("""
    getitem setitem gather take_along_dim index_select index_add index_add_ index_put index_put_
    index_copy index_copy_ index_reduce index_reduce_ scatter scatter_ scatter_add scatter_add_
    scatter_reduce scatter_reduce_ masked_select masked_scatter roll flip sort topk chunk split
    unbind narrow embedding sparse_mm spmm mv lerp conv1d conv2d conv3d
    t T mT transpose permute squeeze unsqueeze diagonal pack_padded_sequence pad_packed_sequence
""")
TRIANGLES = _names("tril tril_ triu triu_")
ROUNDS = _names("round floor ceil trunc sign sgn argmax argmin heaviside bucketize one_hot")
MAY_DROP = DROPOUTS | ATTENDS | RECURRENT
PICKS = _names("getitem select gather narrow")
