"""`lowtide.function`: like tf.function or jax.jit, inside a budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, overload

from lowtide import backends
from lowtide.budget import BudgetLike
from lowtide.models.guarded_function import GuardedFunction
from lowtide.models.keras.recurrent import loops_planned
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
) -> Any:
    """Compile a step as tf.function or jax.jit would, so that it runs within a budget.

    As a decorator, write `@function`, `@function("2GB")` or `@function(budget="2GB")`.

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

    Returns:
        A function with the same signature, which is traced and planned for each new shape.
    """
    target, budget = decorator_arguments("function", fn, budget, "auto")
    options = replace(check_options(budget, recompute, swap, split), xla=bool(jit_compile))
    places = donate_argnums if isinstance(donate_argnums, Sequence) else [donate_argnums]
    donate = [check_count("donate_argnums", place, least=0) for place in places]
    chosen = None if backend is None else backends.load(backend)

    @unconverted
    def decorate(fn: Callable[..., Any]) -> PlannedFunction:
        return GuardedFunction(fn, options, chosen, donate, loops_planned)

    return decorate if target is None else decorate(target)
