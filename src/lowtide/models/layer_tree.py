"""A model's layers and state as plain data, for reports."""

from typing import Any

from lowtide.models.kinds import kind_of
from lowtide.models.protocol import ModelKind, OptimizerState
from lowtide.reports.owners import Anatomy, Layer


def anatomy_of(model: Any, optimizer: OptimizerState | None = None) -> Anatomy:
    """Describe a model whose step has been traced, which is what builds its optimizer.

    `optimizer` is for a model that does not hold its own.
    """
    kind = kind_of(model)
    optimizer = optimizer or kind.optimizer_state(model)
    return Anatomy(
        name=kind.name(model),
        model=_described(kind, model),
        weights=sum(kind.parameter_sizes(model).values()),
        optimizer_name=optimizer.name,
        optimizer_state=optimizer.size,
    )


def _described(kind: ModelKind, layer: Any) -> Layer:
    children = kind.children(layer)
    theirs = {key for child in children for key in kind.parameter_sizes(child)}
    own = sum(size for key, size in kind.parameter_sizes(layer).items() if key not in theirs)
    names = kind.names(layer)
    described = {names[id(child)]: _described(kind, child) for child in children}
    return Layer(layer.__class__.__name__, own, described)
