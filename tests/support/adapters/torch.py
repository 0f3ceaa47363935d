"""The operations that tests need, in PyTorch."""

import functools

import keras
import numpy as np
import torch
import torch.utils.checkpoint

from lowtide.backends.torch import private

TRAITS = {"nested_metrics", "stateful_random", "unbounded_loops"}

nest, cast, ones = keras.tree, keras.ops.cast, keras.ops.ones
sin, tanh, square, sqrt, exp = torch.sin, torch.tanh, torch.square, torch.sqrt, torch.exp
concat, stack, arange, relu, add_bias = torch.cat, torch.stack, torch.arange, torch.relu, torch.add
mean, total, reverse, argmax = keras.ops.mean, keras.ops.sum, keras.ops.flip, keras.ops.argmax
transpose = keras.ops.transpose
rfft, irfft = torch.fft.rfft, torch.fft.irfft


def constant(value, dtype=None):
    """Return a tensor with memory of its own. Python's floats become float32."""
    if torch.is_tensor(value):
        return cast(value, dtype or value.dtype)
    tensor = torch.tensor(value.copy() if isinstance(value, np.ndarray) else value)
    return cast(tensor, dtype) if dtype else tensor


def as_numpy(x):
    return keras.ops.convert_to_numpy(x) if torch.is_tensor(x) else np.asarray(x)


def stop_gradient(x):
    return torch.as_tensor(x).detach()


def shape(x):
    return x.shape


def cond(is_true, if_true, if_false):
    """Run both branches and pick, since a branch in Python cannot be traced."""
    return nest.map_structure(lambda a, b: torch.where(is_true, a, b), if_true(), if_false())


def as_usual(step):
    """Return a step as users mostly run it, which is eagerly."""
    return step


jit = traced = traced_as_written = as_usual


def custom_gradient(fn):
    """Decorate a function that returns its result and a function for its gradients."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, *args):
            result, context.pull = fn(*args)
            return result

        @staticmethod
        def backward(context, *cotangents):
            return context.pull(*cotangents)

    return Custom.apply


def own_checkpoint(fn):
    return lambda *args: torch.utils.checkpoint.checkpoint(fn, *args, use_reentrant=False)


def same_noise(shape):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return torch.rand(tuple(shape))


def reseed():
    """Restart the stream that Keras's unseeded dropout draws from."""
    torch.manual_seed(0)


def next_draw():
    """Return numbers from the framework's global stream."""
    return torch.rand(4)


def gather(x, rows):
    return x[torch.as_tensor(rows)]


def conv2d(x, kernel):
    """Convolve images with their channels last, in as many groups as the kernel implies."""
    images, filters = x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
    groups = x.shape[-1] // kernel.shape[2]
    result = torch.nn.functional.conv2d(images, filters, padding="same", groups=groups)
    return result.permute(0, 2, 3, 1)


def ensure_shape(x, _):
    return x


def repeat(count, body, x):
    for _ in range(count):
        x = body(x)
    return x


def allocate(size):
    """Return an array of `size` bytes whose memory is in use."""
    return torch.ones(size // 4)


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory")


def storage_of(weight):
    """Return the object that holds a Keras weight's memory."""
    return weight.value


@functools.cache
def _callback(place):
    """An operator takes no function, so it takes the number of a list that no guard looks into."""
    return []


@torch.library.custom_op("lowtide_tests::compute", mutates_args=())
def _compute(x: torch.Tensor, callback: int, shape: list[int]) -> torch.Tensor:
    return torch.tensor(np.asarray(_callback(callback)[0](x.numpy()), "float32")).reshape(shape)


@torch.library.custom_op("lowtide_tests::observe", mutates_args=())
def _observe(x: torch.Tensor, callback: int) -> None:
    _callback(callback)[0](x.numpy())


@torch.library.custom_op("lowtide_tests::store", mutates_args=["result"])
def _store(x: torch.Tensor, callback: int, result: torch.Tensor) -> None:
    result.copy_(torch.as_tensor(_callback(callback)[0](x.numpy())))


_compute.register_fake(lambda x, callback, shape: x.new_empty(shape, dtype=torch.float32))
_observe.register_fake(lambda x, callback: None)


def _place_of(fn):
    _callback(id(fn)).append(fn)
    return id(fn)


def pure_callback(fn, x, shape=()):
    """Return `fn(x)`, which Python computes in float32 each time that the operation runs."""
    return _compute(x.detach(), _place_of(fn), list(shape))


def io_callback(fn, x, shape=()):
    """Return the same as `pure_callback`, as an effect: a write to a tensor from outside."""
    with private.modes_paused():
        result = torch.zeros(tuple(shape))
    _store(x.detach(), _place_of(fn), result)
    return result.clone()


def observe(fn, x):
    """Call `fn(x)` in Python as the operation runs, in the program's order."""
    _observe(x.detach(), _place_of(fn))


def finish_effects():
    """Do nothing, since a call returns only after its effects."""


def hiding_memory(fn, x):
    """Return the number `fn(x, ones)`, where `ones` makes arrays that only `measure` sees."""
    return pure_callback(lambda x: fn(x, np.ones), x)


def value_and_gradient(fn, x):
    """Return `fn(x)` and the gradient of its sum."""
    return _with_gradient(fn, x, [])[:2]


def jacobian(fn, x):
    return torch.autograd.functional.jacobian(fn, x)


def with_gradients(fn, layers=(), transform=as_usual):
    """Return a step that gives `fn(x, *rest)`, and the gradients of its first leaf's sum.

    Those are by `x`, and by the trainable weights of `layers`. `transform` may trace the step.
    """

    def step(x, *rest):
        return _with_gradient(lambda x: fn(x, *rest), x, layers)

    return transform(step)


def _with_gradient(fn, x, layers):
    is_inner = any(getattr(each, "requires_grad", False) for each in nest.flatten(x))
    x = nest.map_structure(_watched, x)
    result = fn(x)
    weights = [weight for layer in layers for weight in layer.trainable_variables]
    given = [*nest.flatten(x), *(weight.value for weight in weights)]
    total = nest.flatten(result)[0].sum()
    wanted = [each for each in given if each.requires_grad and total.requires_grad]
    found = wanted and torch.autograd.grad(total, wanted, create_graph=is_inner, allow_unused=True)
    by_id = {id(each): gradient for each, gradient in zip(wanted, found, strict=True)}
    gradients = [torch.zeros_like(x) if by_id.get(id(x)) is None else by_id[id(x)] for x in given]
    count = len(given) - len(weights)
    if not is_inner:
        result = nest.map_structure(lambda x: x.detach() if torch.is_tensor(x) else x, result)
    return result, nest.pack_sequence_as(x, gradients[:count]), gradients[count:]


def _watched(x):
    """Return a tensor that gets a gradient."""
    x = torch.as_tensor(x)
    return x if x.requires_grad else x.detach().requires_grad_(x.is_floating_point())
