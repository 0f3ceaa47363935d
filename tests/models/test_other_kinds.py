"""The entry points on a made-up backend and a made-up kind of model, with no framework."""

import copy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest

import lowtide
from lowtide import backends
from lowtide.backends.protocol import Backend
from lowtide.models import cuts, kinds
from lowtide.models.layer_tree import anatomy_of
from lowtide.models.protocol import OptimizerState
from lowtide.runtime.patches import patched


class Tensor:
    __module__ = "toy"

    def __init__(self, *history):
        self.history = history


@dataclass
class Module:
    label: str
    parts: tuple = ()

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x if self.parts else Tensor(*x.history, self.label)


class Modules:
    """The kind of `Module`. Each innermost one has a weight of ten bytes."""

    CALL = "forward"

    def is_layer(self, target):
        return isinstance(target, Module)

    def is_model(self, target):
        return self.is_layer(target) and bool(target.parts)

    def name(self, layer):
        return layer.label

    def names(self, layer):
        return {id(each): each.label for each in self.descendants(layer)}

    def children(self, layer):
        return list(layer.parts)

    def descendants(self, layer):
        return [each for part in layer.parts for each in (part, *self.descendants(part))]

    def parameter_sizes(self, layer):
        return {id(each): 10 for each in (layer, *self.descendants(layer)) if not each.parts}

    def optimizer_state(self, model):
        return OptimizerState("", 0)

    def is_outermost(self, layer):
        return True

    def calls_wrapped(self, layers, around):
        def hook(layer, call, *args, **kwargs):
            return around(layer, call, args, kwargs)

        return patched([(layer, "forward", partial(hook, layer)) for layer in layers])

    def twin(self, layer, around):
        other = copy.copy(layer)
        other.forward = lambda *args, **kwargs: around(layer, layer.forward, args, kwargs)
        return other


class Chain:
    """Notes what it is asked to checkpoint."""

    def __init__(self):
        self.log = []

    def single(self, fn, arguments, second_run):
        self.log.append("single")
        return self.whole(fn, arguments)

    def block(self, fn, arguments, second_run):
        self.log.append("block")
        return self.whole(fn, arguments)

    def whole(self, fn, arguments):
        args, kwargs = arguments
        return fn(*args, **kwargs)

    def cut(self):
        self.log.append("cut")


@pytest.fixture
def install(monkeypatch):
    """Return a function that makes a backend with some abilities the only one that loads."""

    def install(**abilities):
        steps = SimpleNamespace(mark_cut=lambda x: Tensor(*x.history, "cut"))
        backend = Backend("toy", steps, None, **abilities)
        monkeypatch.setattr(backends, "load", {"toy": backend}.__getitem__)

    monkeypatch.setitem(backends._OWNERS, "toy", "toy")
    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, Modules()])
    return install


@pytest.fixture
def chain(install):
    chain = Chain()
    install(
        tapes=SimpleNamespace(
            may_differentiate=lambda: True, convertible=lambda fn: fn, chain=lambda spare: chain
        )
    )
    return chain


def model():
    return Module("net", tuple(map(Module, "abcd")))


def test_a_function_goes_to_the_tapes_of_its_tensors(chain):
    x = Tensor()
    assert lowtide.checkpoint(lambda x: x)(x) is x
    assert chain.log == ["single"]


def test_a_function_goes_to_the_blocks_of_its_tensors(install):
    seen = []

    def checkpoint(fn, planning, swap, strict):
        seen.append(planning)
        return fn()

    install(blocks=SimpleNamespace(may_differentiate=lambda: True, checkpoint=checkpoint))
    x = Tensor()
    assert lowtide.checkpoint(lambda x: x)(x) is x
    assert seen == [None]


@pytest.mark.parametrize(
    ("feature", "run"),
    [
        ("checkpoint", lambda x: lowtide.checkpoint(id)(x)),
        ("checkpoint", lambda x: lowtide.checkpoint(id, "1GB")(x)),
        ("microbatch", lambda x: lowtide.microbatch(id, 2)(x)),
        ("scan", lambda x: lowtide.scan(id, x, length=2)),
    ],
)
def test_a_missing_ability_is_named(install, feature, run):
    install()
    with pytest.raises(lowtide.UnsupportedError, match=f"{feature} does not work on .*'toy'"):
        run(Tensor())


def test_a_model_is_checkpointed_in_segments(chain):
    assert lowtide.checkpoint(model())(Tensor()).history == tuple("abcd")
    assert chain.log == ["block", "block", "cut"] * 2


def test_layers_are_cut_by_name(install):
    install()
    net = model()
    with cuts.marked(kinds.descendants(net), cuts.check_names(net, ["b"])):
        assert net(Tensor()).history == ("a", "b", "cut", "c", "d")
    with pytest.raises(ValueError, match="'net' has no layer named 'e'"):
        cuts.check_names(net, ["e"])


def test_a_model_is_described_for_reports(install):
    anatomy = anatomy_of(model())
    assert (anatomy.name, anatomy.weights) == ("net", 40)
