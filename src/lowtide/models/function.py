"""`lowtide.function`: like tf.function or jax.jit, inside a budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

from lowtide import backends
from lowtide.budget import BudgetLike
from lowtide.models.static_arguments import StaticArguments
from lowtide.models.user_function import UserFunction
from lowtide.planning.search.stages import Recompute
from lowtide.runtime.user_code import unconverted
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import SwapLike, check_count, check_options, decorator_arguments


@overload
def function(
    fn: Callable[..., Any],
    budget: BudgetLike = ...,
    *,
    swap: SwapLike = ...,
    recompute: Recompute = ...,
    split: bool = ...,
    jit_compile: bool | None = ...,
    backend: str | None = ...,
    donate_argnums: int | Sequence[int] = ...,
    static_argnums: int | Sequence[int] | None = ...,
    static_argnames: str | Iterable[str] | None = ...,
) -> PlannedFunction: ...
@overload
def function(
    fn: BudgetLike = ...,
    budget: BudgetLike = ...,
    *,
    swap: SwapLike = ...,
    recompute: Recompute = ...,
    split: bool = ...,
    jit_compile: bool | None = ...,
    backend: str | None = ...,
    donate_argnums: int | Sequence[int] = ...,
    static_argnums: int | Sequence[int] | None = ...,
    static_argnames: str | Iterable[str] | None = ...,
) -> Callable[[Callable[..., Any]], PlannedFunction]: ...
@unconverted
def function(
    fn: Callable[..., Any] | BudgetLike = None,
    budget: BudgetLike = "auto",
    *,
    swap: SwapLike = None,
    recompute: Recompute = True,
    split: bool = True,
    jit_compile: bool | None = None,
    backend: str | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
) -> Any:
    """Compile a step as tf.function or jax.jit would, so that it runs within a budget.

    As a decorator, write `@function`, `@function("2GB")` or `@function(budget="2GB")`. On JAX it
    also stands in for nnx.jit, and takes and returns Equinox's modules.

    Example:
        >>> import lowtide, tensorflow as tf
        >>> weight = tf.Variable(3.0)
        >>> @lowtide.function("2GB")
        ... def step(x):
        ...     with tf.GradientTape() as tape:
        ...         loss = tf.square(weight * x)
        ...     weight.assign_sub(0.25 * tape.gradient(loss, weight))
        ...     return loss
        >>> float(step(tf.constant(1.0))), float(weight)
        (9.0, 1.5)

    Args:
        fn: A whole step: forward pass, gradients and update.
        budget: The most that its variables, arguments, activations and gradients may take, in any
            form that `limit` takes.
        swap: Where activations may wait off the device: "host", "disk" or a folder.
        recompute: Whether operations may run again. "cheap" excludes convolutions and products.
        split: Whether large operations may run slice by slice, where that makes the budget
            reachable or the step quicker.
        jit_compile: Whether TensorFlow compiles the step with XLA, or PyTorch with Inductor.
        backend: "tensorflow", "jax" or "torch", for when the arguments and the code do not tell.
        donate_argnums: The arguments whose memory the step may reuse, as in jax.jit.
        static_argnums: The positions of arguments that are not traced, as in jax.jit. They must be
            hashable, and each new value is traced and planned.
        static_argnames: The same by name. Either implies the other.

    Returns:
        A function with the same signature, which is traced and planned for each new shape.
    """
    target, budget = decorator_arguments("function", fn, budget, "auto")
    options = replace(check_options(budget, recompute, swap, split), xla=bool(jit_compile))
    places = donate_argnums if isinstance(donate_argnums, Sequence) else [donate_argnums]
    donate = [check_count("donate_argnums", place, least=0) for place in places]
    statics = StaticArguments.parse(static_argnums, static_argnames)
    chosen = None if backend is None else backends.load(backend)

    @unconverted
    def decorate(fn: Callable[..., Any]) -> PlannedFunction:
        return UserFunction(fn, options, chosen, donate, statics)

    return decorate if target is None else decorate(target)
