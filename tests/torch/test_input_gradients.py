"""Input gradients of plain modules and functions, against autograd over all rows."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from gradient_helpers import assert_close, rows
from processes import code_blocks
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import lowtide
from lowtide import input_gradients
from lowtide.sensitivity.writers import sinks

pytestmark = pytest.mark.filterwarnings("error::lowtide.LowtideWarning")

X = rows(23, 4)


def mlp(outputs=1, seed=0):
    torch.manual_seed(seed)
    hidden = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5)
    return nn.Sequential(*hidden, nn.Linear(8, outputs))


def expected(module, x=X, pick=lambda y: y, *others):
    x = torch.tensor(x, requires_grad=True)
    y = copy.deepcopy(module).eval()(x.clone(), *others)
    return torch.autograd.grad(pick(y).sum(), x)[0].numpy()


class Around(nn.Module):
    """Calls a function with its network and its input."""

    def __init__(self, fn):
        super().__init__()
        self.fn, self.net = fn, mlp()

    def forward(self, x):
        return self.fn(self.net, x)


class Priced(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.towns = mlp(), nn.Embedding(5, 1)

    def forward(self, x, town, scale=2.0):
        return {"price": self.net(x) * self.towns(town) * scale}


def test_a_module_runs_in_eval_mode_and_is_left_as_it_was():
    module = mlp(outputs=13)
    module[0].eval()
    modes, state = [x.training for x in module.modules()], copy.deepcopy(module.state_dict())
    jacobian = np.stack([expected(module, X, lambda y, i=i: y[:, i]) for i in range(13)], axis=1)
    draws = torch.get_rng_state()
    for batch_size in (None, 1, 5):
        assert_close(input_gradients(module, X, batch_size=batch_size), jacobian)
    with pytest.raises(ValueError, match="out of range"):
        input_gradients(module, X, output=13)
    assert [each.training for each in module.modules()] == modes
    assert all(map(torch.equal, state.values(), module.state_dict().values()))
    assert all(each.grad is None for each in module.parameters())
    assert torch.equal(draws, torch.get_rng_state())
    alive = weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert alive() is None


def test_the_weights_set_the_dtype():
    double = mlp().double()
    found = input_gradients(double, X)
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, expected(double, X.astype(float)), rtol=1e-12)
    assert input_gradients(mlp(), X.astype(float)).dtype == np.float32
    narrow = input_gradients(mlp().bfloat16(), torch.tensor(X).bfloat16())
    assert narrow.dtype == np.float32
    np.testing.assert_allclose(narrow, expected(mlp()), atol=0.01)


@pytest.mark.parametrize(
    "fn",
    [
        lambda net, x: net(x.relu_()),
        lambda net, x: net(x) * (2 if x.isfinite().all().item() else 1),
        lambda net, x: checkpoint(net, x, use_reentrant=False),
        lambda net, x: lowtide.checkpoint(net)(x),
        lambda net, x: net(x).squeeze(),
        lambda net, x: net(torch.sparse.mm(torch.eye(4).to_sparse(), x.T).T),
    ],
    ids=["in place", "untraceable", "checkpoint", "lowtide.checkpoint", "squeezed", "sparse"],
)
def test_any_eager_code_works(fn):
    module, x = Around(fn), X.copy()
    assert_close(input_gradients(module, x, batch_size=11), expected(module))
    assert np.array_equal(x, X)


def test_limits_wrappers_and_gradient_modes_change_nothing():
    wanted = expected(mlp())
    for module in (lowtide.limit(mlp(), 100), mlp().requires_grad_(False), torch.compile(mlp())):
        assert_close(input_gradients(module, X), wanted)
    module = mlp()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(input_gradients(module, X), wanted)


def test_a_recurrent_module_drops_nothing():
    lstm, x = nn.LSTM(3, 2, num_layers=2, dropout=0.5, batch_first=True), rows(5, 4, 3)

    def last(y):
        return y[0][:, -1, 0]

    assert_close(input_gradients(lstm, x, output=last), expected(lstm, x, last))
    assert (lstm.training, lstm.dropout) == (True, 0.5)


def test_a_function_has_its_modules_in_eval_mode_and_else_the_datas_dtype():
    module = mlp()
    found = input_gradients(lambda x: 3 * module(x), X.astype(float))
    assert_close(found, 3 * expected(module))
    assert module.training
    assert_close(input_gradients(module.forward, X), expected(module))
    a, b = input_gradients(lambda a, b: (a * b.sin()).sum(1), [X.astype(float), X])
    assert (a.dtype, b.dtype) == (np.float64, np.float32)
    assert_close(b, X * np.cos(X))


def test_several_inputs_go_by_position_or_by_keyword():
    module, towns = Priced(), torch.arange(len(X)) % 5
    wanted = expected(module, X, lambda y: y["price"], towns)
    x = torch.tensor(X, requires_grad=True)
    for data in ([x, towns], DataLoader(TensorDataset(x.detach(), towns, towns), batch_size=4)):
        found, none = input_gradients(module, data)
        assert_close(found, wanted)
        assert none is None
    for data in (
        {"town": towns, "x": X},
        [{"town": t, "x": row} for t, row in zip(towns, X, strict=True)],
    ):
        given = data if isinstance(data, dict) else DataLoader(data, batch_size=4)
        assert_close(input_gradients(module, given, output="price")["x"], wanted)
    whole = input_gradients(Around(lambda net, x: net(x["a"])), {"a": X})
    assert_close(whole["a"], expected(mlp()))


def test_datasets_and_loaders():
    class Once(IterableDataset):
        items = iter(X)

        def __iter__(self):
            return self.items

    module, labelled = mlp(), TensorDataset(torch.tensor(X), torch.zeros(len(X)))
    for data in (labelled, DataLoader(labelled, batch_size=5), Once()):
        assert_close(input_gradients(module, data, batch_size=7), expected(module))
    for option in ("shuffle", "drop_last"):
        with pytest.warns(lowtide.LowtideWarning, match=option):
            input_gradients(module, DataLoader(labelled, batch_size=5, **{option: True}))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (mlp(), X[:, :3], r"rows of shape \(3,\) of float32.*\n.*columns="),
        (mlp(), X.astype("uint8"), "convert those that it takes as real ones"),
        (mlp(), X.astype(str), "holds text"),
        (mlp(), torch.tensor(X).to_sparse(), "to_dense"),
        (mlp(), DataLoader([]), "is empty"),
        (mlp(), DataLoader([{"input": X[0], "id": "a"}]), r"str without rows at \['id'\]"),
        (mlp(), DataLoader([X[0], X[0, :3]]), "rows change shape"),
        (Priced(), X, r"takes the inputs \(x, town, scale\), but the data has 1"),
        (nn.LazyLinear(1), X, "no weights yet"),
        (lambda x: x.argmax(1), X, "int64, which has no gradient"),
        ("model.pt", X, "Expected a Keras model, a PyTorch module"),
    ],
)
def test_mistakes_are_named(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        input_gradients(model, data)


def test_an_output_without_a_gradient_is_reported():
    with pytest.warns(lowtide.LowtideWarning, match="no gradient"):
        assert not input_gradients(Around(lambda net, x: net(x.detach())), X).any()


def added_by(fn):
    """Return the most bytes that PyTorch's allocator has handed out during a call."""
    with profile(profile_memory=True) as profiler:
        fn()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Linear(4, 8192), nn.Tanh(), nn.Linear(8192, 1)], (4,)),
        (lambda: [nn.Conv1d(256, 256, 3), nn.Tanh(), nn.Conv1d(256, 1, 6)], (256, 8)),
    ],
    ids=["linear", "convolution"],
)
def test_the_budget_holds(layers, shape):
    module, x, budget = nn.Sequential(*layers()), rows(600, *shape), 8 * 2**20
    added = added_by(lambda: input_gradients(module, x, budget=budget))
    assert budget / 8 < added <= budget < added_by(lambda: input_gradients(module, x))


def interrupt(model, out):
    write, calls = sinks.FileSink.write, iter(range(2))

    def write_twice(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sinks.FileSink, "write", write_twice)
        with pytest.raises(KeyboardInterrupt):
            input_gradients(model, X, out=out, batch_size=8)


def scaled(net, x, by=2.0, order=(1, 0, 2, 3)):
    return net(x[:, torch.tensor(order)]) * by


def with_other_statistics():
    module = Around(scaled)
    module.net[1].running_var += 1
    return module


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (scaled, lambda: Around(scaled), "after row 16"),
        (scaled, with_other_statistics, "another model"),
        (scaled, lambda: Around(lambda net, x: scaled(net, x, by=3.0)), "another model"),
        (
            scaled,
            lambda: Around(lambda net, x: scaled(net, x, order=(3, 2, 1, 0))),
            "another model",
        ),
        (lambda net, x: net(x) - x, lambda: Around(lambda net, x: -x + net(x)), "another model"),
        (lambda net, x: net(x).sin(), lambda: Around(lambda net, x: net(x).cos()), "another model"),
        (lambda net, x: net(x) * bool(x.isfinite().all()), None, "cannot be checked"),
        (lambda net, x: net(x) * len(x[0].tolist()), None, "cannot be checked"),
        (lambda net, x: net(x) + 0 * x[x > 0].sum(), None, "cannot be checked"),
    ],
)
def test_only_the_same_weights_and_code_resume(first, second, message, tmp_path, capsys):
    interrupt(Around(first), tmp_path / "out.npy")
    module = second() if second else Around(first)
    found = np.load(input_gradients(module, X, out=tmp_path / "out.npy", batch_size=5))
    assert message in capsys.readouterr().err
    assert_close(found, input_gradients(module, X))


def test_the_manuals_example_runs():
    (source,), names = code_blocks("input-gradients.md", "py"), {}
    exec(source, names)
    assert names["top_score"].shape == (1000, 20)


def test_a_dask_array_keeps_the_weights_and_the_mode_of_the_call():
    import dask.array as da

    module = mlp()
    wanted, lazy = expected(module), input_gradients(module, da.from_array(X, chunks=(10, 4)))
    nn.init.zeros_(module[0].weight)
    assert_close(lazy.compute(), wanted)
