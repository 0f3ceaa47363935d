"""What lowtide takes PyTorch's private interfaces to do. `test_compile.py` has the compiler's."""

import logging
import warnings

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from lowtide.backends.torch import private

aten = torch.ops.aten


class Listener(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(private.name_of(operator))
        return operator(*args, **kwargs or {})


def leaf():
    return torch.ones(3, requires_grad=True)


def test_a_mode_sees_the_backward_pass_unless_it_is_paused():
    loss = leaf().sin().sum()
    with Listener() as listener:
        with private.modes_paused():
            torch.ones(3).tanh()
        loss.backward()
    assert "cos" in listener.names
    assert "tanh" not in listener.names


def test_function_modes_can_be_paused():
    with torch.device("meta"), private.function_modes_paused():
        assert torch.ones(1).device.type == "cpu"


@pytest.mark.parametrize("use", [torch.Tensor.item, torch.nonzero])
def test_a_fake_tensor_has_strides_and_no_values(use):
    with private.fake_mode():
        fake = torch.empty(2**20, 2**20).t()
        assert isinstance(fake, private.FakeTensor)
        assert fake.stride() == (1, 2**20)
        with pytest.raises(private.NEEDS_VALUES):
            use(fake[0, 0])


def test_a_schema_names_what_is_written_but_for_batch_norms_statistics():
    def written(operator):
        return [each.name for each in private.parameters_of(operator) if each.is_write]

    assert private.name_of(aten.add_.Tensor) == "add_"
    assert private.parameters_of(aten.add_.Tensor)[-1].default_value == 1
    assert (written(aten.add_.Tensor), written(aten.add.out)) == (["self"], ["out"])
    assert written(aten.native_batch_norm.default) == []


def test_only_a_composite_operator_is_decomposed():
    x = torch.ones(2, 2)
    assert private.decomposed(aten.matmul.default, (x, x), {}).tolist() == [[2, 2], [2, 2]]
    assert private.decomposed(aten.mm.default, (x, x), {}) is NotImplemented


def test_a_version_counts_writes_through_views_and_can_be_set():
    x = leaf()
    loss = x.square().sum()
    x.detach()[0].add_(0)
    assert private.version_of(x) == 1
    with private.versions_set([(x, 0)]):
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_with_hidden_contents_are_not_plain():
    x = torch.ones(2, dtype=torch.complex64)
    others = [x.conj(), x.conj().imag, x.to_sparse(), torch._efficientzerotensor(2), 1.0]
    assert private.is_plain(x)
    assert not any(map(private.is_plain, others))


@pytest.mark.parametrize("retains", [False, True])
def test_a_running_node_tells_its_number_and_whether_the_graph_is_kept(retains):
    y, seen = leaf().sin(), []
    number = private.newest_node()
    y.grad_fn.register_prehook(
        lambda _: seen.extend([private.running_node(), private.keeps_graph()])
    )
    y.sum().backward(retain_graph=retains)
    assert seen == [number, retains]
    assert private.running_node() is None


def test_transforms_and_saved_tensor_hooks_are_noticed():
    seen = [private.is_transforming(), private.has_saved_tensor_hooks()]
    torch.vmap(lambda x: seen.append(private.is_transforming()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level(), torch.autograd.graph.save_on_cpu():
        seen += [private.is_transforming(), private.has_saved_tensor_hooks()]
    assert seen == [False, False, True, True, True]


def test_autocast_can_be_switched_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), private.without_autocast():
        assert (x @ x).dtype == torch.float32


def test_hooks_on_a_tensor_are_found_and_muted():
    x, y = leaf(), leaf()
    assert not private.has_hooks(x)
    x.register_hook(lambda gradient: 2 * gradient)
    y.register_post_accumulate_grad_hook(lambda _: None)
    assert private.has_hooks(x)
    assert private.has_hooks(y)
    with private.hooks_muted([x]):
        assert torch.autograd.grad(x.sum(), x)[0][0] == 1
    assert torch.autograd.grad(x.sum(), x)[0][0] == 2


def test_hooks_on_modules_are_found():
    module = torch.nn.Identity()
    for register in (module.register_full_backward_hook, module.register_full_backward_pre_hook):
        with register(lambda *_: None):
            assert private.has_backward_hooks(module)
    with register_module_forward_hook(lambda *_: None):
        assert private.has_global_hooks()
    assert not private.has_backward_hooks(module)
    assert not private.has_global_hooks()


def test_an_optimizers_hooks_are_told_from_a_schedulers_wrapper():
    optimizer = torch.optim.SGD([leaf()])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: None):
            assert private.has_own_step(optimizer)
    assert not private.has_own_step(optimizer)
    private.note_step(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_a_hook_goes_to_the_table_that_was_taken_before():
    y = leaf().sin()
    table = private.hooks_on(y)
    assert not table
    y.register_hook(torch.neg)
    assert list(table.values()) == [torch.neg]


def test_a_node_knows_whether_the_pass_goes_on_to_another():
    x, seen = leaf(), []
    y = x.sin()
    z = y.cos()
    z.grad_fn.register_prehook(
        lambda _: seen.append(private.will_run(y.grad_fn.next_functions[0][0]))
    )
    torch.autograd.grad(z.sum(), y, retain_graph=True)
    z.sum().backward()
    assert seen == [False, True]


@pytest.mark.parametrize(("dtype", "unfolds"), [(torch.float32, False), (torch.float64, True)])
def test_the_kernel_of_a_convolution_is_known(dtype, unfolds):
    x, weight = torch.ones(2, 4, 8, 8, dtype=dtype), torch.ones(4, 4, 3, 3, dtype=dtype)
    assert private.unfolds(x, weight, None, [1], [0], [1], False, [0], 1) == unfolds


def test_an_open_size_leaves_a_guard_when_it_is_compared_or_made_a_number():
    environment = private.shape_environment()
    size = private.open_size(environment, 7)
    symbol = private.expression_of(size)
    with private.fake_mode(environment), private.symbolic_rules():
        made = torch.empty(size, 3).tanh().flatten()
        with pytest.raises(private.NEEDS_VALUES):
            made[0].item()
    assert private.expression_of(made.shape[0]) == 3 * symbol
    assert private.example_of(made.shape[0]) == 21
    assert not private.guards_of(environment)
    assert size > 5
    assert [bool(private.guards_of(environment)[0].subs(symbol, n)) for n in (5, 6)] == [
        False,
        True,
    ]
    assert int(size) == 7
    assert not private.guards_of(environment)[-1].subs(symbol, 8)


def test_a_fake_can_be_made_from_its_description():
    fake = private.fake_tensor_with((2, 3), (1, 2), torch.int8, torch.device("cpu"))
    assert (fake.shape, fake.stride(), fake.device.type) == ((2, 3), (1, 2), "cpu")


def test_a_fake_tensors_failure_can_go_unlogged(monkeypatch):
    records = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: records.append(record))
    with private.failures_unlogged(), private.fake_mode(), pytest.raises(RuntimeError):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert not records
