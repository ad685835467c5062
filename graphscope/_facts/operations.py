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
EXPLICIT_CUTS = _names("detach detach_ data tensor as_tensor asarray new_tensor deepcopy")
ESCAPES = _names("item tolist numpy array float int complex dlpack")
CONSTRUCTORS = _names("tensor as_tensor asarray new_tensor full full_like new_full scalar_tensor")
SAMPLERS = _names("normal bernoulli poisson")
SUMS = _names("add add_ sub sub_ rsub subtract stack")
LINEAR = SUMS | _names("""
    mul mul_ multiply div div_ truediv true_divide divide neg negative sum mean
    to float double type type_as view reshape squeeze unsqueeze clone contiguous cpu cuda
""")
# How a sample meets its own distribution in a log-probability or a straight-through estimator.
SCORES = _names("""
    sub rsub mul where xlogy binary_cross_entropy binary_cross_entropy_with_logits
    gaussian_nll_loss poisson_nll_loss mse_loss l1_loss
""")
KEEPS_SAMPLE = _names("detach data clamp clip stack cat getitem")
REPLACES_VALUE = _names("copy_ foreach_copy_")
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
    LinalgSlogdet WeightNormInterface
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
MASKS = _names("mul multiply where masked_fill getitem gather index_select dropout")


# Whose values shape the result: the first tensor's, all but its, or each operand its own result's.
FIRST_OPERAND = _names("to type_as expand_as view_as reshape_as")
LATER_OPERANDS = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new new_zeros new_ones new_empty new_full new_tensor
""")
PAIRED = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
