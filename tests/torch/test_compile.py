"""lowtide under torch.compile. Most tests train one model, so that its kernels compile once."""

import functools
import warnings
from collections import Counter

import pytest
import torch
import torch._dynamo
import torch._inductor.config
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.proxy_tensor import make_fx

import lowtide
from lowtide.backends.torch import compiling, private
from lowtide.backends.torch.emit import executor
from lowtide.backends.torch.emit.fused import Inductor
from lowtide.errors import LowtideWarning
from lowtide.runtime.stretches import Fused

ROWS, WIDTH, BUDGET = 2048, 64, "70%"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x):
        y = self.linear(x)
        return x + self.dropout(y * torch.sigmoid(y))


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block(), Block())

    def forward(self, x):
        return super().forward(x).square().mean()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        y = self.linear(x)
        return ((torch.tanh(y @ y.mT) * 3).softmax(-1) @ x).square().mean()


class Graphs(list):
    """A backend for torch.compile that notes the calls in each graph, and runs it as it is."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self, module, inputs):
        self.append(Counter(getattr(node.target, "__name__", "") for node in module.graph.nodes))
        return module.forward

    def compile(self, target, **options):
        return torch.compile(target, backend=self, **options)

    def have_whole_model(self):
        return any(calls["sigmoid"] == 3 for calls in self)


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return Graphs()


@pytest.fixture
def fused(monkeypatch):
    """List the operators of each stretch that has run compiled."""
    ran, run = [], Fused.run

    def noted(self, *args):
        if has_run := run(self, *args):
            ran.append({self.ops[i].name.rpartition("/")[2] for i in self.stretch.members})
        return has_run

    monkeypatch.setattr(Fused, "run", noted)
    return ran


@pytest.fixture
def frames(monkeypatch):
    """List the files of the frames that Dynamo sets out to compile."""
    files, run = [], InstructionTranslator.run

    def noted(self):
        files.append(self.f_code.co_filename)
        return run(self)

    monkeypatch.setattr(InstructionTranslator, "run", noted)
    return files


def same(value):
    return value


def trained(on_model=same, on_step=same, make=Stack, shape=(ROWS, WIDTH)):
    """Return the losses and the weights of three steps, and the next random number."""
    torch.manual_seed(0)
    model = make()
    optimizer, call = torch.optim.SGD(model.parameters(), 0.1), on_model(model)

    def step(x):
        optimizer.zero_grad()
        loss = call(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = on_step(step)
    losses = [run(torch.randn(shape)) for _ in range(3)]
    return losses, [each.detach() for each in model.parameters()], torch.rand(1)


eager = functools.cache(trained)


def limited(model):
    return lowtide.limit(model, BUDGET)


def planned(step, **options):
    return lowtide.function(step, BUDGET, **options)


def in_place(module, backend, **options):
    module.compile(backend=backend, **options)
    return module


def by_blocks(model, backend):
    for block in model:
        block.compile(backend=backend, fullgraph=True)
    return model


ON_MODEL = {
    "compile(limit)": lambda m, g: g.compile(limited(m)),
    "compile(limit, fullgraph)": lambda m, g: g.compile(limited(m), fullgraph=True),
    "limit(compile)": lambda m, g: limited(g.compile(m)),
    "model.compile": lambda m, g: in_place(limited(m), g),
    "compiled blocks": lambda m, g: limited(by_blocks(m, g)),
    "compiled caller": lambda m, g: g.compile(lambda x, call=limited(m): call(x) + 0),  # noqa: B008
    "compile(checkpoint)": lambda m, g: g.compile(lowtide.checkpoint(m, BUDGET)),
    "checkpoint(compile)": lambda m, g: lowtide.checkpoint(g.compile(m), BUDGET),
    "checkpoint of a function": lambda m, g: g.compile(lowtide.checkpoint(m.forward, BUDGET)),
}
ON_STEP = {
    "compile(function)": lambda step, g: g.compile(planned(step)),
    "function(compile)": lambda step, g: planned(g.compile(step)),
    "jit_compile": lambda step, g: planned(step, jit_compile=True),
}


@pytest.mark.parametrize("order", ON_MODEL)
def test_a_compiled_model_trains_by_a_fused_plan(order, graphs, fused, frames):
    torch.testing.assert_close(trained(lambda model: ON_MODEL[order](model, graphs)), eager())
    assert any({"sigmoid", "mul"} <= each for each in fused)
    assert not any(calls["sigmoid"] for calls in graphs)
    assert not [name for name in frames if name.startswith(lowtide.__path__[0])]


@pytest.mark.parametrize("order", ON_STEP)
def test_a_compiled_step_trains_by_a_fused_plan(order, graphs, fused, frames):
    torch.testing.assert_close(trained(on_step=lambda step: ON_STEP[order](step, graphs)), eager())
    assert any({"sigmoid", "mul"} <= each for each in fused)
    assert not [name for name in frames if name.startswith(lowtide.__path__[0])]


def test_a_backward_pass_inside_a_compiled_step_is_not_traced(graphs, fused, frames):
    torch.testing.assert_close(trained(limited, graphs.compile), eager())
    assert any("sigmoid_backward" in each for each in fused)
    assert not [name for name in frames if name.startswith(lowtide.__path__[0])]


def test_nothing_is_fused_unless_the_user_compiles(graphs, fused):
    model, x = limited(Stack()), torch.randn(ROWS, WIDTH)
    graphs.compile(model)(x).backward()
    assert fused
    fused.clear()
    model.zero_grad()
    model(x).backward()
    assert not fused


@pytest.mark.parametrize("order", [name for name in ON_MODEL if name != "compiled blocks"])
def test_without_gradients_the_model_is_compiled_as_usual(order, graphs):
    call, x = ON_MODEL[order](Stack(), graphs), torch.randn(ROWS, WIDTH)
    call(x).backward()
    with torch.no_grad():
        call(x)
    assert graphs.have_whole_model()


def test_a_step_that_fits_is_compiled_as_usual(graphs, fused):
    result = trained(on_step=lambda step: graphs.compile(lowtide.function(step, "4GB")))
    torch.testing.assert_close(result, eager())
    assert graphs.have_whole_model()
    assert not fused


def test_checkpointed_blocks_in_a_compiled_model_keep_only_their_inputs(graphs, fused):
    def checkpointed(model):
        blocks = graphs.compile(nn.Sequential(*map(lowtide.checkpoint, model)))
        return lambda x: blocks(x).square().mean()

    torch.testing.assert_close(trained(checkpointed), eager())
    fused.clear()
    loss = checkpointed(Stack())(torch.randn(ROWS, WIDTH))
    forward = sum("sigmoid" in each for each in fused)
    loss.backward()
    assert (forward, sum("sigmoid" in each for each in fused)) == (3, 6)


def test_a_checkpointed_block_that_cannot_be_traced_runs_unfused(graphs, fused):
    def branching(model):
        return graphs.compile(lowtide.checkpoint(lambda x: model(x) if x.any() else None))

    torch.testing.assert_close(trained(branching), eager(), rtol=0, atol=0)
    assert not fused


def test_a_checkpoint_that_is_made_in_compiled_code_is_planned(graphs, fused):
    def inline(model):
        return graphs.compile(lambda x: lowtide.checkpoint(model.forward, BUDGET)(x))

    torch.testing.assert_close(trained(inline), eager())
    assert fused


def test_a_step_that_cannot_be_traced_has_its_compiled_model_fused(graphs, fused):
    def printing(step):
        return planned(lambda x: torch.tensor(step(x).item()))

    with pytest.warns(LowtideWarning, match="cannot be planned as a whole"):
        result = trained(graphs.compile, printing)
    torch.testing.assert_close(result, eager())
    assert fused


def test_fullgraph_around_a_planned_call_says_what_to_do(graphs):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Leave out fullgraph=True"):
        trained(on_step=lambda step: graphs.compile(planned(step), fullgraph=True))


def test_without_a_cpp_compiler_the_plan_runs_unfused(graphs, fused, monkeypatch):
    monkeypatch.setattr(executor, "INDUCTOR", Inductor())
    missing = {"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}
    with torch._inductor.config.patch(missing), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = trained(lambda model: graphs.compile(limited(model)))
    torch.testing.assert_close(result, eager(), rtol=0, atol=0)
    (warning,) = (each for each in caught if each.category is LowtideWarning)
    assert "Inductor has failed" in str(warning.message)
    assert not fused


@pytest.mark.costly
def test_loops_over_slices_are_fused_within_the_budget(graphs, fused):
    options, budget = {"make": Attention, "shape": (4, 1024, 16)}, 20 * 2**20
    peaks = []

    def measured(step):
        def run(x):
            with lowtide.measure("torch") as measurement:
                loss = step(x)
            peaks.append(measurement.added)
            return loss

        return run

    result = trained(lambda m: graphs.compile(lowtide.limit(m, budget)), measured, **options)
    torch.testing.assert_close(result, trained(**options))
    assert sum({"tanh", "_softmax"} <= each for each in fused) > 3 * 2  # trips in three steps
    assert peaks[-1] < budget


@pytest.mark.costly
def test_the_gradient_of_a_maximum_finds_its_element_after_a_repeat(graphs):
    class Peaks(Stack):
        def forward(self, x):
            total = 0
            for block in self:
                y = torch.tanh(block.linear(x) * 0.3).exp() * 0.7
                x, total = y.sin() * y, total + y.amax(-1).mean()
            return total

    result = trained(lambda model: graphs.compile(lowtide.limit(model, "min")), make=Peaks)
    torch.testing.assert_close(result, trained(make=Peaks))


@pytest.mark.costly
def test_half_precision_and_channels_last_give_eager_results(graphs, fused):
    class Convolutions(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(inplace=True))
            self.layers = nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.SiLU())

        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                y = self.layers(x.contiguous(memory_format=torch.channels_last))
            return y.float().square().mean()

    options = {"make": Convolutions, "shape": (8, 8, 64, 64)}
    result = trained(lambda model: graphs.compile(lowtide.limit(model, "4GB")), **options)
    torch.testing.assert_close(result, trained(**options), rtol=0.01, atol=1e-3)
    assert fused


def test_a_function_that_allocates_more_than_its_room_is_refused():
    compiler, x = Inductor(), torch.ones(64, 32)
    assert compiler.compiled(_two_results, [x], room=2 * x.nbytes - 1) is None
    function = compiler.compiled(_two_results, [x], room=2 * x.nbytes)
    torch.testing.assert_close(list(function(x)), _two_results(x))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: [x, x.cos()],
        lambda x: [x.sin()] * 2,
        lambda x: [x.sin(), x.t().contiguous().t()],
    ],
    ids=["an input", "one tensor twice", "other strides"],
)
def test_a_function_whose_results_lie_elsewhere_than_traced_is_refused(wrong, monkeypatch):
    monkeypatch.setattr(private, "inductor_compiled", lambda module: (wrong, 0))
    assert Inductor().compiled(_two_results, [torch.ones(64, 32)], room=2**30) is None


def _two_results(x):
    return [x.sin(), x.cos()]


# Canaries for the private interfaces of Dynamo and Inductor.


def test_inductor_tells_its_allocations_even_from_its_cache():
    x = torch.ones(64, 32)
    for _ in range(2):
        module = make_fx(_two_results, tracing_mode="fake")(x)
        with private.rounding_as_eager():
            assert private.inductor_compiled(module)[1] == 2 * x.nbytes


@pytest.mark.xfail(torch.__version__ < "2.13", reason="its C++ code leaves the casts out")
def test_a_fused_function_rounds_half_precision_after_each_operator():
    def there_and_back(x):
        return [(x + 256) - 256]

    x = torch.full((64,), 0.5, dtype=torch.bfloat16)
    assert not Inductor().compiled(there_and_back, [x], room=2**30)(x)[0].any()


def test_a_paused_function_counts_as_a_request_and_compiles_later(graphs):
    function = graphs.compile(lambda x: x.sin(), fullgraph=True)
    with compiling.paused():
        assert not compiling.is_wanted()
        function(torch.ones(2))
        assert compiling.is_wanted()
    assert not graphs
    assert not compiling.is_wanted()
    function(torch.ones(2))
    assert graphs
