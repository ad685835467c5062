"""Every private name of torch that graphscope uses. What differs is found by looking."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils.data import dataloader

Node: TypeAlias = Any  # autograd's nodes have no common class at run time

no_torch_function: Any = torch._C.DisableTorchFunction
mode_count: Callable[[], int] = torch._C._len_torch_function_stack
pop_mode: Callable[[], object] = torch._C._pop_torch_function_stack
push_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
mode_at: Callable[[int], object] = torch._C._get_function_stack_at
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
address_of: Callable[[Tensor], int] = operator.attrgetter("_cdata")
foreach_norm: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
foreach_sub_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_sub_
_group: Any = torch._C._group_tensors_by_device_and_dtype
_built_in_nodes: Any = torch._C._functions
AccumulateGrad: Any = _built_in_nodes.AccumulateGrad
SET_GRAD_MODE = "_set_grad_enabled"
FOREACH = "_foreach_"
MODULE_HOOK = "BackwardHookFunction"  # the node that calls a module's backward hooks
REPLICATES = "Broadcast"  # DataParallel's: all its inputs, once for each device
COMPILED = "CompiledFunction"  # the node of a compiled region
CHECKPOINT = "CheckpointFunction"  # the node of a reentrant checkpoint
CHECKPOINT_HOOKS = "_checkpoint_hook"  # in `torch.utils.checkpoint`, for any other
# torch's own Functions that leave each row where it is, and that are there to call hooks.
PASS_THROUGH = ("_DDPSink", MODULE_HOOK)
DispatchMode: Any = _python_dispatch.TorchDispatchMode
LoaderIterator: Any = dataloader._BaseDataLoaderIter

no_autocast: Any = torch._C._DisableAutocast
no_dispatch: Any = torch._C._DisableTorchDispatch
no_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView  # a view is then a detached tensor
sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
forward_ad_is_on: Callable[[], bool] = torch._C._is_fwd_grad_enabled
transform_level: Callable[[], int | None] = torch._C._functorch.maybe_current_level
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
MODULE_CALL: CodeType = nn.Module._wrapped_call_impl.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(len).__code__  # wraps each one's `step`
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_is_batched = torch._C._functorch.is_legacy_batchedtensor
# torch 2.16 has no TorchScript.
_builtin_table: Any = getattr(sys.modules.get("torch.jit._builtins"), "_get_builtin_table", dict)
_autograd: Any = torch._C._autograd

# Older releases lack these two.
CAN_PACK = hasattr(_autograd, "_make_saved_tensor")
# Without this, a slot can only be read by unpacking it, and nothing says whether that runs a hook.
SLOTS_SHOW_HOOKS = hasattr(_autograd.SavedTensor, "unpack_hook")


def sparse_values(tensor: Tensor) -> Tensor | None:
    """The elements that a tensor of another layout stores, with repeated indices added up."""
    if tensor.is_mkldnn:
        return None
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of one of another layout. Unlike coalescing, it is free."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [] if tensor.is_mkldnn else [tensor.values()]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Out of sight of the program's modes, such as a FLOP counter, and of its autocast cache."""
    with _python_dispatch._disable_current_modes(), no_autocast(), torch.no_grad():
        yield


def sequence_function(name: str) -> Callable[..., Any]:
    """The function behind a recurrent layer, multi-head attention or a convolution."""
    function: Callable[..., Any] = getattr(nn.functional, name, None) or getattr(torch._VF, name)
    return function


def by_device_and_dtype(tensors: Sequence[Tensor]) -> list[tuple[list[Tensor], list[int]]]:
    """The groups that one launch can work on, each with its members' positions."""
    return [(group, positions) for (group,), positions in _group([tensors], True).values()]


def is_transformed(tensor: Tensor) -> bool:
    return bool(_is_wrapped(tensor) or _is_batched(tensor))


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> Node | None:
    """The node whose backward this thread is in."""
    return torch._C._current_autograd_node()


def ends_recompute_early(error: BaseException) -> bool:
    """torch raises this to itself once a recompute has made all that backward needs."""
    return isinstance(error, checkpoint._StopRecomputationError)


def autocast_may_cache() -> bool:
    """Whether this is inside an autocast block: its cache is only emptied as the outermost ends."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


def is_device_lost(error: BaseException) -> bool:
    """After a device-side assert every call on the device raises, whoever makes it."""
    return isinstance(error, torch.AcceleratorError) and "out of memory" not in str(error)


def is_clipping(frames: Iterable[FrameType]) -> bool:
    """Whether a clip is among these callers. `get_total_norm` and an infinite bound only read."""
    for call in (f.f_locals for f in frames if f.f_code.co_name == "_no_grad_wrapper"):
        if "clip" in call["func"].__name__:
            bound = call["args"][1] if len(call["args"]) > 1 else call["kwargs"].get("max_norm")
            return not (isinstance(bound, float) and math.isinf(bound))
    return False


# Each of torch's clipping functions calls this one before it changes any gradient. Programs import
# the public functions by name, so a patch on those would not be called.
CLIP_HELPER: tuple[Any, str] = torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype"


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Unlike `get_scale`, this does not wait for the device."""
    return scaler._scale if scaler.is_enabled() else None


def found_overflow(scaler: torch.amp.GradScaler, optimizer: object) -> bool:
    """Ask between the scaler's `step` and its `update`. This waits for the device."""
    state = scaler._per_optimizer_states.get(id(optimizer), {}) if scaler.is_enabled() else {}
    return any(each.item() for each in state.get("found_inf_per_device", {}).values())


def is_default_device(mode: object) -> bool:
    """The mode behind `torch.set_default_device`."""
    return mode is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break Dynamo would compile our hooks, and all that they call, as user code."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


@contextlib.contextmanager
def scripted_as(replacement: object, original: object) -> Iterator[None]:
    """TorchScript knows its built-ins by their `id`, and would try to compile a replacement."""
    table = _builtin_table()
    adds = id(original) in table and id(replacement) not in table
    if adds:
        table[id(replacement)] = table[id(original)]
    try:
        yield
    finally:
        if adds:
            del table[id(replacement)]


# Saved tensors


# The saved-tensor hooks in force, if any.
foreign_hooks: Callable[[], tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None]
foreign_hooks = functools.partial(_autograd._top_saved_tensors_default_hooks, False)


def may_push_hooks() -> bool:
    return bool(_autograd._saved_tensors_hooks_is_enabled()) and not torch.is_anomaly_enabled()


def save_as_torch_does(tensor: Tensor) -> Any:
    """Pack an operand so that `.unpack()` makes torch's own version check. No hook may be on."""
    return _autograd._make_saved_tensor(tensor, False)


def _slot_names(node_type: Any) -> tuple[str, ...]:
    """A custom Function's node has one list. Its class is not cached, as it may hold tensors."""
    return ("tensors",) if hasattr(node_type, "_forward_cls") else _built_in_slot_names(node_type)


@functools.cache
def _built_in_slot_names(node_type: Any) -> tuple[str, ...]:
    prefix = "_raw_saved_"
    return tuple(name.removeprefix(prefix) for name in dir(node_type) if name.startswith(prefix))


def raw_slots(node: Node, name: str) -> tuple[Any, ...]:
    try:
        raw = getattr(node, f"_raw_saved_{name}", ())
    except RuntimeError:  # a freed list of slots
        return ()
    return raw if isinstance(raw, tuple) else (raw,)


def saved_values(node: Node) -> Iterator[tuple[str, Any]]:
    """Yield each slot's tensor, or what a hook packed instead, with no check and no recompute.

    A slot dangles once its node dies; this generator holds the node for as long as it reads.
    """
    for name in _slot_names(node.__class__):
        slots = raw_slots(node, name)
        if all(hasattr(type(slot), "data") for slot in slots):
            values = [slot.data for slot in slots]
        else:
            unpacked = _unpack(node, name)
            values = list(unpacked) if isinstance(unpacked, tuple) else [unpacked]
        yield from ((name, v) for v in values if v is not None and not isinstance(v, Exception))


def saved_attributes(node: Node) -> dict[str, Any]:
    """A built-in node's `_saved_*` attributes, also where reading them would raise."""
    prefix, slots = "_saved_", _slot_names(node.__class__)
    attributes = {}
    for name in (each.removeprefix(prefix) for each in dir(node) if each.startswith(prefix)):
        value = _unpack(node, name)
        if name in slots and not isinstance(value, Tensor | tuple):
            value = next((v for slot, v in saved_values(node) if slot == name), None)
        attributes[prefix + name] = None if isinstance(value, Exception) else value
    return attributes


def unpacked_tensors(node: Node) -> Iterator[Tensor]:
    """Yield what the node's backward would be given, with their `grad_fn`. No hook is run."""
    for name in _slot_names(node.__class__):
        unpacked = _unpack(node, name)
        values = unpacked if isinstance(unpacked, tuple) else [unpacked]
        yield from (value for value in values if isinstance(value, Tensor))


def unpack_hooks(node: Node) -> Iterator[object]:
    for name in _slot_names(node.__class__):
        for slot in raw_slots(node, name):
            if hook := getattr(slot, "unpack_hook", None):
                yield hook


def unpack_errors(node: Node) -> Iterator[str]:
    """Yield what torch would raise for each of the node's slots."""
    for name in _slot_names(node.__class__):
        if isinstance(error := _unpack(node, name), RuntimeError):
            yield str(error)


def _unpack(node: Node, name: str) -> object:
    if any(getattr(slot, "unpack_hook", None) for slot in raw_slots(node, name)):
        return None  # it would run the user's code, or a whole recompute
    function = function_of(node)
    if getattr(function, "clear_saved_tensors_on_access", False):
        return None
    try:
        # Unpacking detaches, and the program's dispatch modes must not see that.
        with (
            _python_dispatch._disable_current_modes()
            if _dispatch_modes()
            else contextlib.nullcontext()
        ):
            return node.saved_tensors if function else getattr(node, f"_saved_{name}")
    except RuntimeError as error:
        return error.with_traceback(None)


# Nodes, leaves and modules


def function_of(node: Node) -> Any:
    """The custom `Function` class behind a node, or None."""
    return getattr(type(node), "_forward_cls", None)


def is_built_in(node: Node) -> bool:
    """One of torch's derivative formulas: not an extension's node, nor TorchScript's."""
    return getattr(_built_in_nodes, type(node).__name__, None) is type(node)


def gradients_expected_by(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each gradient that a node takes."""
    return list(node._input_metadata)


def sequence_number_of(node: Node) -> int:
    return int(node._sequence_nr())


def output_shape(node: Node) -> tuple[int, ...] | None:
    """The shape of the first result of a node's operation. A nested tensor has none."""
    results = node._input_metadata  # the inputs of a backward are the results of its forward
    return tuple(results[0].shape) if results and not results[0].is_nested_tensor else None


def pose_as_view(shadow: Any, base: object) -> None:
    """Give a stand-in for a tensor what torchviz asks of a view."""
    shadow._base, shadow._is_view = base, lambda: base is not None


def tensor_hooks(tensor: Tensor) -> dict[Any, Any]:
    """The tensor's gradient hooks. Unlike `register_hook`, this works on a frozen parameter too."""
    hooks: dict[Any, Any] = tensor._backward_hooks or OrderedDict()
    tensor._backward_hooks = hooks
    return hooks


def revive_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Have torch call the recorders' hooks again. The program's own must stay dead."""
    listed = tensor._backward_hooks or {}
    hooks = tensor._backward_hooks = OrderedDict(
        (k, v) for k, v in listed.items() if type(k) is not int
    )
    return hooks


def has_hooks(tensor: Tensor) -> bool:
    """The program's, which `register_hook` lists by number, and not those of a recorder."""
    numbered = any(type(key) is int for key in tensor._backward_hooks or ())
    return numbered or bool(tensor._post_accumulate_grad_hooks)


def drop_empty_hooks(tensor: Tensor) -> None:
    """Left in place, an empty table would swallow hooks registered after `swap_tensors`."""
    if tensor._backward_hooks is not None and not tensor._backward_hooks:
        tensor._backward_hooks = None


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def has_others_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Beside the one pair of global hooks that a recorder has."""
    everyones = sys.modules["torch.optim.optimizer"]
    count = len(everyones._global_optimizer_pre_hooks) + len(everyones._global_optimizer_post_hooks)
    own = getattr(optimizer, "_optimizer_step_post_hooks", None)
    return count > 2 or bool(own) or has_step_pre_hooks(optimizer)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_buffers", {})  # type: ignore[no-any-return]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})  # type: ignore[no-any-return]


def own_modules(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(forward_hooks(module))


def forward_hooks(module: nn.Module) -> list[Any]:
    tables = (vars(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks"))
    return [hook for table in tables for hook in table.values()]


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """What a module holds outside torch's registries."""
    return ((k, v) for k, v in list(vars(module).items()) if k not in _MODULE_INTERNALS)


_MODULE_INTERNALS = {*vars(nn.Module()), "_flat_weights"}


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper, whose name for it the user never wrote."""
    if type(module).__name__ == "OptimizedModule":
        return own_modules(module).get("_orig_mod")
    if type(module).__name__ == "FullyShardedDataParallel":
        return own_modules(module).get("_fsdp_wrapped_module")
    parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    wraps = isinstance(module, parallel) or type(module).__name__ == "DeepSpeedEngine"
    return own_modules(module).get("module") if wraps else None


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or "_compiled_call_impl" in vars(module)


def flattened_in(flat: Tensor) -> Iterator[tuple[nn.Module, str, Tensor | None]]:
    """Each slot that FSDP1 fills with a view of this, and its own parameter if that is kept."""
    slots = getattr(flat, "_param_infos", ())
    originals = getattr(flat, "_params", None) or [None] * len(slots)
    for slot, original in zip(slots, originals, strict=True):
        yield slot.module, slot.param_name, original


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor: any operation on the whole may start a collective."""
    return getattr(tensor, "_local_tensor", tensor)
