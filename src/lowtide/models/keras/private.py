"""Every private name of Keras that lowtide uses, each with the reason that it is needed.

Modules are looked up among those that are imported, since lowtide must not import a Keras that the
user has not. A name that has moved may therefore read as absent and raise nothing, so canary tests
watch each of those.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from lowtide.runtime.generators import Rehearsal
from lowtide.runtime.patches import patched

# Packages and modules


def packages() -> list[ModuleType]:
    """List the Keras packages that the user has imported."""
    return [package for name in ("keras", "tf_keras") if (package := sys.modules.get(name))]


def package_of_symbol(leaf: Any) -> ModuleType | None:
    """Return the Keras package if `leaf` is a tensor of a Functional model under construction.

    Keras 2 does not export the classes of those tensors.
    """
    if not type(leaf).__name__.endswith("KerasTensor"):
        return None
    return sys.modules[type(leaf).__module__.partition(".")[0]]


def is_keras_2(model: Any) -> bool:
    """Return whether it is a model of Keras 2, which either package may be."""
    return hasattr(model, "_train_counter")


def safe_mode(keras: ModuleType) -> Any:
    """Return a scope in which loading runs no stored code.

    Keras 2 ignores its `safe_mode` argument for .h5 files, but obeys this.
    """
    serialization = importlib.import_module(f"{keras.__name__}.src.saving.serialization_lib")
    return serialization.SafeModeScope(True)


def kept_session(keras: ModuleType) -> Any:
    """Return the session that Keras 2 trains in, or None.

    The public `get_session` would make one, and fill missing weights with random values.
    """
    backend = sys.modules.get(f"{keras.__name__}.src.backend")
    return getattr(getattr(backend, "_SESSION", None), "session", None)


def _keras_3(path: str) -> Any:
    return sys.modules.get(f"keras.src.{path}")


def _keras_2(path: str) -> Any:
    """Return a module of Keras 2, if that is imported. Up to TensorFlow 2.15 it is `keras`."""
    names = (keras.__name__ for keras in reversed(packages()) if not hasattr(keras, "ops"))
    return next((sys.modules.get(f"{name}.src.{path}") for name in names), None)


# Layers and variables

BOOKKEEPING = frozenset(
    {"built", "call", "stop_training", "_called", "_name_scope", "_parent_path", "_path"}
)
"""Attributes of a layer that change between calls without changing what a call computes."""

LOOP_STATE = frozenset(
    {"history", "predict_function", "test_function", "train_function", "_eval_epoch_iterator"}
)
"""Attributes of a model that `fit` and its like replace, and that Keras's steps do not read."""

TRAINABLE = "_trainable"
"""The attribute behind `trainable`, whose setter would pass the value on to all a layer holds."""


def is_private_table(name: str, value: Any) -> bool:
    """Whether an attribute is a private container. In a layer, most are Keras's bookkeeping."""
    return name[0] == "_" and isinstance(value, list | dict | tuple)


def sublayers(layer: Any, recursive: bool) -> list[Any]:
    """List the layers that a layer holds. Only models have the public `layers`."""
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def takes_training(layer: Any) -> bool:
    """Return whether Keras 3 passes `training` to an object, which need not be a layer."""
    return bool(getattr(layer, "_call_has_training_arg", False))


def stored_value(variable: Any) -> Any:
    """Return a variable's array as it is. The public `value` is cast under mixed precision."""
    return variable._value


def is_functional(model: Any) -> bool:
    """Return whether a model is a graph of layers. Keras 2 does not export that class."""
    return hasattr(model, "_nodes_by_depth")


def graph_runner(layer: Any) -> Any:
    """Return the Functional model of Keras 3 that runs a layer's call, or None.

    For a Sequential model it is a hidden one.
    """
    model = getattr(layer, "_functional", None) or layer
    return model if hasattr(model, "_run_through_graph") else None


def node_arguments(model: Any) -> list[Any]:
    """List the symbolic arguments of each call in a Functional model of Keras 3.

    Each has `keras_tensors`, and the method FILL_IN.
    """
    return [node.arguments for nodes in model._nodes_by_depth.values() for node in nodes]


FILL_IN = "fill_in"
"""Takes the dict in which a running model holds all its tensors, which nothing else hands out."""


# Masks


def mask_of(tensor: Any) -> Any:
    """Return the mask that Keras has attached to a tensor, or None. No public function does."""
    if masking := _keras_3("backend.common.masking"):
        return masking.get_keras_mask(tensor)
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attach a mask to a tensor. Keras 3 keeps a table for arrays that take no attributes."""
    if mask is mask_of(tensor):
        return
    if masking := _keras_3("backend.common.masking"):
        masking.set_keras_mask(tensor, mask)
    else:
        tensor._keras_mask = mask


# What `add_loss` collects

CLEAR_LOSSES = "_clear_losses"
"""The method by which an outermost call forgets the losses of the last, in all its layers."""


def own_losses(layer: Any) -> list[Any]:
    """List what a layer itself has added. The public `losses` has children's and regularizers'."""
    return list(layer._get_own_losses() if stateless_scope() else _loss_list(layer))


def set_own_losses(layer: Any, losses: list[Any]) -> None:
    """Replace what a layer has added. Publicly a loss can only be added."""
    scope = stateless_scope()
    if scope is None:
        _loss_list(layer)[:] = losses
        return
    # The scope holds all the losses, and each layer the ids of its own.
    scope.losses[:] = [loss for loss in scope.losses if id(loss) not in layer._loss_ids]
    layer._loss_ids.clear()
    layer.add_loss(losses)


def _loss_list(layer: Any) -> list[Any]:
    is_keras_2_layer = hasattr(type(layer), "_eager_losses")
    losses: list[Any] = layer._eager_losses if is_keras_2_layer else layer._losses
    return losses


# The state of a thread, which a call inherits from its callers. None of it can be read publicly.

_CALL_CONTEXT = "current_call_ctx"
COMPUTING_STATE = (_CALL_CONTEXT, "autocast_scope", "stateless_scope", "flash_attention")
"""The entries of Keras 3's state that decide what a layer computes."""
BUILDING_STATE = (
    "dtype_policy",
    "name_scope_stack",
    "remat_scope_stack",
    "custom_objects_scope_dict",
)
"""The entries that decide only how new layers are made."""


class ThreadAttribute(NamedTuple):
    """An attribute that holds a piece of a thread's state."""

    owner: Any
    name: str

    def get(self) -> Any:
        return getattr(self.owner, self.name, None)

    def set(self, value: Any) -> None:
        setattr(self.owner, self.name, value)

    def detached(self, value: Any) -> Any:
        """Return a value of this slot in a form that later calls do not change."""
        if self.name == "_state" and value:
            return {**value, "inputs": None}  # which would stay in memory
        return copy.copy(value) if self.name == _CALL_CONTEXT or type(value) is list else value


def thread_slots() -> list[ThreadAttribute]:
    """List the places where the imported Keras packages keep a thread's state."""
    slots: list[ThreadAttribute] = []
    if state := _keras_3("backend.common.global_state"):
        names = (*COMPUTING_STATE, *BUILDING_STATE)
        slots += [ThreadAttribute(state.GLOBAL_STATE_TRACKER, name) for name in names]
    if layer_utils := _keras_2("engine.base_layer_utils"):
        context = layer_utils.call_context()
        autocast = _keras_2("mixed_precision.autocast_variable")._autocast_dtype
        slots += [
            ThreadAttribute(context, "_state"),
            ThreadAttribute(context, "in_call"),
            ThreadAttribute(autocast, "dtype"),
        ]
    return slots


def inherited_settings() -> list[Any]:
    """List what a call would inherit now, such as `training` and the compute dtype."""
    return [_setting(slot) for slot in thread_slots() if slot.name not in BUILDING_STATE]


def _setting(slot: ThreadAttribute) -> Any:
    value = slot.get()
    if value is None:
        return None
    if slot.name == _CALL_CONTEXT:
        return {name: item for name, item in vars(value).items() if name != "entry_layer"}
    if slot.name == "_state":
        return value.get("call_context_args", {"training": value.get("training")})
    return value.dtype if slot.name == "autocast_scope" else value


def entry_layer() -> Any:
    """Return the outermost layer of Keras 3 whose call is running, or None."""
    context = _thread_state(_CALL_CONTEXT)
    return None if context is None else context.entry_layer


def stateless_scope() -> Any:
    """Return the innermost open `keras.StatelessScope`, or None."""
    return _thread_state("stateless_scope")


def _thread_state(name: str) -> Any:
    state = _keras_3("backend.common.global_state")
    return None if state is None else state.get_global_attribute(name)


# Keras 2's seeds, which it counts and draws in Python


def seeds_uncounted() -> AbstractContextManager[None]:
    """Keep this thread's draws from advancing the layers' seeds. They all get the current one."""
    backend = _keras_2("backend")
    if backend is None:
        return nullcontext()
    return patched([(backend.RandomGenerator, "make_legacy_seed", lambda _, source: source._seed)])


@contextmanager
def seeds_restored(model: Any) -> Iterator[None]:
    """Put a model's seeds back after the block, since a trace would shift every later one."""
    if not is_keras_2(model):
        yield
        return
    keras = next(keras for keras in packages() if isinstance(model, keras.Model))
    backend = sys.modules[f"{keras.__name__}.src.backend"]
    shared = getattr(backend._SEED_GENERATOR, "generator", None)
    state = shared.getstate() if shared else None
    layers = (model, *sublayers(model, recursive=True))
    sources = [layer._random_generator for layer in layers if hasattr(layer, "_random_generator")]
    seeds = [source._seed for source in sources]
    try:
        # Without a generator of its own it draws from Python's, which other threads may be using.
        with nullcontext() if shared else Rehearsal().active():
            yield
    finally:
        if shared:
            shared.setstate(state)
        for source, seed in zip(sources, seeds, strict=True):
            source._seed = seed


# What `compile` sets up. Keras 2 has no public names for these.


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if is_keras_2(model) else model.compiled)


def steps_per_execution(model: Any) -> int:
    if is_keras_2(model):
        return int(model._steps_per_execution.numpy())
    return int(model.steps_per_execution)


def is_optimizer_built(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "built", getattr(optimizer, "_built", False)))


def build_for(model: Any, data: Any) -> None:
    """Build the loss, the metrics and the optimizer of Keras 3 for a batch, as `fit` does."""
    model._symbolic_build(data_batch=data)


def optimizer_name(optimizer: Any) -> str:
    return str(getattr(optimizer, "name", None) or getattr(optimizer, "_name", ""))


# The terms of a compiled loss


def compiled_loss_count(model: Any) -> int:
    """Count the terms of the compiled loss. The public `loss` is whatever the user passed."""
    if is_keras_2(model):
        return sum(loss is not None for loss in model.compiled_loss._losses or ())
    return len(getattr(model._compile_loss, "_flat_losses", None) or ())


def loss_reducer(model: Any) -> tuple[ModuleType, str]:
    """Return the module and the name of the one function that sees a term's values and mask."""
    if is_keras_2(model):
        return _keras_2("utils.losses_utils"), "apply_valid_mask"
    return _keras_3("losses.loss"), "reduce_weighted_values"


def masked_weights(weights: Any, mask: Any, dtype: Any, reduction: str) -> Any:
    """Return the sample weights by whose sum Keras 3 divides a term."""
    return _keras_3("losses.loss").apply_mask(weights, mask, dtype, reduction)


# The trainer on TensorFlow


def count_step(model: Any) -> None:
    """Advance Keras 2's count of steps, which summaries read, as its own train function does."""
    model._train_counter.assign_add(1)


def reduce_logs(model: Any, logs: Any) -> Any:
    """Join the replicas' logs, as Keras's own train function does."""
    trainer = sys.modules[type(model).make_train_function.__module__]
    method = model.distribute_reduction_method if is_keras_2(model) else "auto"
    return trainer.reduce_per_replica(logs, model.distribute_strategy, method)


# The trainer on JAX

_JAX_STATE = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


def jax_train_function(model: Any, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Put `step(state, data)` in Keras's own loop over `steps_per_execution`, without its jit."""
    unjitted = SimpleNamespace(
        run_eagerly=True, jit_compile=False, steps_per_execution=model.steps_per_execution
    )
    function: Callable[[Any, Any], Any] = type(model)._make_function(unjitted, step)
    return function


def jax_batch(model: Any, data: Any) -> Any:
    """Put a batch on the devices, as `fit` does."""
    trainer = sys.modules[type(model)._make_function.__module__]
    place = getattr(trainer, "_data_to_jax_arrays_on_devices", None) or trainer._distribute_data
    return place(data)


def jax_state(model: Any, data: Any) -> Any:
    """Build the optimizer and the metrics as `fit` does, and return the state that a step takes."""
    build_for(model, data)
    return model._get_jax_state(**dict.fromkeys(_JAX_STATE, True))


def set_jax_state(model: Any, state: Any) -> None:
    """Put a step's state into the variables, which `fit` has emptied."""
    model._jax_state = dict(zip(_JAX_STATE, state, strict=True))
    sync = getattr(model, "state_sync", None) or model.jax_state_sync  # 3.15 has the latter
    sync()


# Keras on PyTorch

Site = tuple[Any, str]
"""A module or a class, and the name of a function in it."""


class TorchSites(NamedTuple):
    """The functions of Keras that cannot be traced as they are."""

    generator: Site
    """Makes a torch.Generator from the number in a seed tensor."""
    rewording: Site
    """Says whether an error in a layer is replaced by one that lists the call's arguments."""
    conds: list[Site]
    builders: list[Site]
    """They make variables, and may draw the seeds of initializers."""
    named: list[Site]
    """Methods whose operations a report lists under their object's name."""


def torch_sites() -> TorchSites | None:
    """Return None unless Keras is imported and runs on PyTorch."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "torch":
        return None
    # Older versions have no package `ops`, and export `cond` from the backend itself.
    homes = map(
        _keras_3, ("backend.torch.ops", "backend.torch.ops.core", "backend.torch.core", "backend")
    )
    return TorchSites(
        generator=(_keras_3("backend.torch.random"), "torch_seed_generator"),
        rewording=(_keras_3("utils.traceback_utils"), "is_traceback_filtering_enabled"),
        conds=[(home, "cond") for home in homes if hasattr(home, "cond")],
        builders=[
            (_keras_3("backend.common.variables").Variable, "__init__"),
            (_keras_3("random.seed_generator"), "global_seed_generator"),
            (keras.layers.Layer, "_maybe_build"),
        ],
        named=[
            (keras.layers.Layer, "__call__"),
            (_keras_3("optimizers.base_optimizer").BaseOptimizer, "apply"),
        ],
    )


def torch_seed(seed: Any) -> Any:
    """Draw from a seed of Keras's, and return as a tensor what it would seed a generator with."""
    first, second = _keras_3("random.seed_generator").draw_seed(seed)
    return (first + second).long() & 0xFFFFFFFF


def is_symbolic_run() -> bool:
    """Return whether Keras on PyTorch is working out shapes, with tensors that have no values."""
    return bool(_thread_state("torch_device") == "meta")


def distribute_on_torch(model: Any) -> None:
    """Wrap a model in DistributedDataParallel where Keras's own train function would."""
    if initialize := getattr(model, "_initialize_ddp", None):
        initialize()


# Recurrent layers


def is_fused(layer: Any, mask: Any) -> bool:
    """Return whether Keras 3 runs a recurrent layer with cuDNN. It only finds out by trying."""
    keras = sys.modules["keras"]
    name, cell = keras.backend.backend(), layer.cell
    is_gru = isinstance(layer, keras.layers.GRU)
    if not getattr(layer, "use_cudnn", False) or cell.recurrent_dropout:
        return False
    if (name == "jax" and is_gru) or (name != "tensorflow" and mask is not None):
        return False
    settings = [cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias]
    is_standard = cell.reset_after if is_gru else True
    return is_standard and bool(_keras_3(f"backend.{name}.rnn").cudnn_ok(*settings))


def fuses_both_directions(layer: Any, mask: Any, initial_state: Any) -> bool:
    """Return whether a Bidirectional layer would run one kernel, past its layers' own calls."""
    if sys.modules["keras"].backend.backend() == "tensorflow":
        return False
    may_fuse = (getattr(layer, name)(mask, initial_state) for name in _checks_for_fusing(layer))
    return any(may_fuse) and is_fused(layer.forward_layer, mask)


def directions_apart(layer: Any) -> AbstractContextManager[None]:
    """Make such a layer call its two layers inside a block."""
    return patched([(layer, name, lambda *_: False) for name in _checks_for_fusing(layer)])


def _checks_for_fusing(layer: Any) -> list[str]:
    names = "_can_attempt_fused_lstm", "_can_attempt_fused_gru"
    return [name for name in names if hasattr(layer, name)]


def recurrent_functions_of_keras_2() -> tuple[Any, list[tuple[Any, str, Callable[..., Any]]]]:
    """Return the module that Keras 2's layers take `rnn` from, or None if that is not imported.

    The list has each function that chooses between cuDNN and a portable one: its module, its name,
    and the portable function.
    """
    modules = {name: _keras_2(f"layers.rnn.{name}") for name in ("lstm", "gru")}
    return _keras_2("backend"), [
        (module, f"{name}_with_backend_selection", getattr(module, f"standard_{name}"))
        for name, module in modules.items()
        if module
    ]
