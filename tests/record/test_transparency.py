"""Traps in torch that would let a tracer change the program. Untraced torch is the oracle."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import graphscope


def outcome(program):
    torch.manual_seed(0)
    try:
        result = program()
    except RuntimeError as error:
        return str(error)
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in result]


def assert_unchanged(program):
    expected = outcome(program)
    with graphscope.trace(show=False) as trace:
        assert outcome(program) == expected
    return trace, expected


def saved_result():
    y = torch.ones(3, requires_grad=True).exp()
    return y, y


def saved_operand():
    other = torch.ones(3)
    return torch.ones(3, requires_grad=True) * other, other


def saved_through_a_view():
    y, other = torch.ones(2, 3, requires_grad=True) + 1, torch.ones(3, requires_grad=True) + 1
    y[0].mul_(other)
    return y, other


def saved_by_foreach():
    other = torch.ones(3, requires_grad=True) + 1
    return torch._foreach_mul([torch.ones(3, requires_grad=True)], [other])[0], other


def saved_index():
    y, index = torch.ones(3, requires_grad=True) + 1, torch.tensor([0])
    y[index] = 5
    return y, index


SAVES = [saved_result, saved_operand, saved_through_a_view, saved_by_foreach, saved_index]


@pytest.mark.parametrize("save", SAVES)
def test_the_version_check_survives_with_its_text_even_after_the_block(save):
    def spoil(output, saved):
        saved.add_(1)
        output.sum().backward()

    _, expected = assert_unchanged(lambda: spoil(*save()))
    assert "modified by an inplace operation" in expected
    with graphscope.trace(show=False):
        pair = save()
    assert outcome(lambda: spoil(*pair)) == expected


def test_a_saved_operand_follows_new_data_as_in_torch():
    def program():
        x, w = torch.ones(2, 3, requires_grad=True), nn.Parameter(torch.ones(3))
        y = x + 1
        y[0].mul_(w)
        w.data = torch.full((3,), 7.0)
        y.sum().backward()
        return [x.grad]

    assert_unchanged(program)


def test_the_users_saved_tensor_hooks_run_as_often():
    def program():
        calls = []
        x = torch.ones(3, requires_grad=True)
        with saved_tensors_hooks(
            lambda t: calls.append("pack") or t, lambda t: calls.append("un") or t
        ):
            y = (x * x).exp()
        y.sum().backward()
        return [calls, x.grad]

    assert_unchanged(program)


def test_a_checkpoint_is_recomputed_once():
    def program():
        layer, calls = nn.Linear(3, 3), []
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
        checkpoint(lambda x: layer(x).tanh(), torch.randn(3), use_reentrant=False).sum().backward()
        return [calls, layer.weight.grad]

    assert_unchanged(program)


def test_a_function_gets_back_the_very_parameter_that_it_saved():
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].scale

    def program():
        w = nn.Parameter(torch.ones(2))
        w.scale = 3
        Identity.apply(w).sum().backward()
        return [w.grad]

    assert assert_unchanged(program)[1] == [[3, 3]]


def test_torch_func_works_and_is_a_stated_gap():
    def program():
        layer, x = nn.Linear(3, 2), torch.randn(4, 3)
        jacobians = torch.func.vmap(torch.func.jacrev(layer))(x)
        (jacobians.square().sum() + layer(x).sum()).backward()
        return [jacobians, layer.weight.grad]

    trace, _ = assert_unchanged(program)
    trace.assert_clean()
    assert any("torch.func" in gap for gap in trace.gaps)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_and_batched_gradients():
    def program():
        x = torch.randn(3, requires_grad=True)
        with torch.autograd.detect_anomaly():
            y = x + 1
            y[:2].mul_(x[:2])
            y.sum().backward()
        return [x.grad, torch.autograd.functional.jacobian(torch.sqrt, x.abs(), vectorize=True)]

    assert_unchanged(program)


def test_a_dispatch_mode_sees_only_the_program():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    def program():
        layer = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        seen.clear()
        with Log():
            layer(torch.randn(2, 3)).softmax(-1).sum().backward()
            optimizer.step()
        return [seen[:]]

    seen = []
    assert_unchanged(program)


def test_another_function_mode_sees_only_the_program():
    class Log(TorchFunctionMode):
        def __init__(self):
            self.seen = []

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def program():
        with Log() as log:
            nn.Linear(2, 2)(torch.ones(2)).sqrt().sum().backward()
        return [log.seen]

    assert_unchanged(program)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_transformer_fast_path_stays_on():
    def program():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 2).eval()
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        with torch.no_grad():
            return [model(torch.randn(2, 5, 16), src_key_padding_mask=padding)]

    assert assert_unchanged(program)[1][0][1][4] == [0] * 16  # only the fast path zeroes padding


def test_warnings_keep_their_lines_and_their_number():
    def program():
        y = torch.ones(2, requires_grad=True) * 2
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            y.grad
            y.grad
            torch.tensor(y)
            nn.functional.softmax(y)
            nn.functional.mse_loss(y, y[:, None])
        return [[(each.filename, each.lineno, str(each.message)) for each in caught]]

    assert len(assert_unchanged(program)[1][0]) == 5


def test_tensors_pickle_and_copy_as_before():
    def program():
        layer, w = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        off = (layer(w) * w).detach()
        with warnings.catch_warnings(action="error"):
            torch.save([layer, w, off], io.BytesIO())
            twin = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
        return [twin.weight, vars(w), vars(off), vars(layer.weight), sorted(vars(layer))]

    assert_unchanged(program)


def test_swapping_tensors_works_and_is_followed():
    def program():
        layer = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        layer(torch.randn(3, 2))
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            layer.double().load_state_dict(copy.deepcopy(layer.state_dict()))
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        layer(torch.randn(3, 2).double()).exp().sum().backward()
        return [layer[0].weight.grad]

    assert_unchanged(program)[0].assert_clean()


def test_a_parameter_may_change_shape_between_steps():
    def program():
        w = nn.Parameter(torch.ones(2))
        w.sum().backward()
        w.grad, w.data = None, torch.ones(5)
        w.square().sum().backward()
        return [w.grad]

    assert_unchanged(program)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_raise_when_looked_at():
    def program():
        lazy = nn.LazyLinear(2)
        with torch.inference_mode():
            inferred = (torch.ones(2, 3) * 2).add_(1)
        sparse = nn.Embedding(5, 3, sparse=True)
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], requires_grad=True)
        meta = nn.Linear(2, 2, device="meta")
        meta(torch.ones(2, device="meta")).sqrt().sum().backward()
        rows = lazy(sparse(torch.tensor([0, 1])) + inferred).unbind()
        complex_ = torch.ones(2, dtype=torch.cfloat, requires_grad=True)
        (rows[0].sum() + (nested * 2).to_padded_tensor(0).sum() + complex_.abs().sum()).backward()
        return [lazy.weight.grad, sparse.weight.grad.to_dense(), complex_.grad.real]

    assert not isinstance(assert_unchanged(program)[1], str)


def test_a_view_that_torch_will_not_differentiate_raises_the_same():
    def program():
        base = torch.ones(4, requires_grad=True) * 2
        first, _ = base.chunk(2)
        base.add_(1)
        return [first * 2]

    assert "modified inplace" in assert_unchanged(program)[1]


def test_escaped_values_keep_their_exact_types():
    with graphscope.trace(show=False):
        y = torch.ones(2, requires_grad=True) * 2
        kinds = [type(each).__name__ for each in (y[0].item(), y.tolist(), y.detach().numpy())]
    assert kinds == ["float", "list", "ndarray"]


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    def program():
        w = nn.Parameter(torch.ones(2))
        y = (torch.ones(2).as_subclass(Tagged) * w).exp()
        y.sum().backward()
        return [type(y).__name__, w.grad]

    assert_unchanged(program)[0].assert_clean()


def test_autocast():
    def program():
        layer = nn.Linear(3, 3)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = layer(layer(torch.randn(2, 3))).softmax(-1).square().sum()
        loss.backward()
        return [layer.weight.grad]

    assert_unchanged(program)[0].assert_clean()


def test_no_tensor_lives_longer_than_it_would():
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    gc.disable()
    try:
        with graphscope.trace(show=False) as trace:
            x = torch.randn(2, 3)
            hidden = layer(x).sqrt()
            detached = hidden.detach()
            hidden.sum().backward(retain_graph=True)  # the search for names reads this frame
            optimizer.step()
            storages = [weakref.ref(t.untyped_storage()) for t in (x, hidden, layer.weight.grad)]
            assert trace.parameters
            del x, hidden, detached
            optimizer.zero_grad()
            assert [each() for each in storages] == [None] * 3
            weight = weakref.ref(layer.weight.untyped_storage())
            del layer, optimizer
            assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("snapshot", ["locals()", "vars()"])
def test_a_dict_from_locals_is_not_refilled(run, snapshot):
    program = f"""
        def main(self=None, rate=0.1):
            config = {snapshot}
            del config["self"]
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.ones(2)).backward()
                optimizer.step()
            return config
        config = main()
    """
    assert run(program).names["config"] == {"rate": 0.1}


def test_the_probe_does_not_run_a_custom_ops_backward_again(run):
    program = """
        calls = []
        @torch.library.custom_op("transparency::counted", mutates_args=())
        def counted(x: torch.Tensor) -> torch.Tensor:
            return x.clone()
        counted.register_autograd(lambda ctx, g: calls.append(1) or g * len(calls))
        first, second = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            second(counted(first(torch.randn(8, 4)))).square().mean().backward()
            optimizer.step()
    """
    bare, probed = run(program, traced=False).names, run(program, probe=True).names
    assert probed["calls"] == bare["calls"]
    assert torch.equal(probed["first"].weight, bare["first"].weight)
