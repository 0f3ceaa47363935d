"""Says along which axes an operation can run slice by slice, in the notation of einsum.

Each axis of each input and output has a letter, or WHOLE. A matrix product is `mk,kn->mn`. Cut
every axis with one letter to the same range and run the operation:

- If the outputs have that letter, they are that range of the whole outputs.
- If they lack it, the results for all ranges are put together by `combine`.
- If only the outputs have it, as with a broadcast, the operation is asked for a shorter result.

Unknown means whole, so a backend may leave any operation out of its table. The functions here
cover the usual patterns. They are cached, since a model repeats a few shapes many times.
"""

import math
import string
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

WHOLE = "_"
"""An axis that is never cut."""

Shape = tuple[int, ...]
Combine = Literal["sum", "mean", "max", "min"]

_LETTERS = string.ascii_letters
_THIN = 8  # a border is at most this fraction of its axis, since a loop works on it in vain
_cached = lru_cache(maxsize=4096)


class Border(NamedTuple):
    """Says that an output is an input with rows added at the ends of one axis, and nothing else.

    Negative numbers are rows that are cropped, as by `logits[:, :-1]`.
    """

    place: int
    """Of the input."""
    axis: int
    before: int
    after: int


class Axes(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    combine: Combine = "sum"
    regroups: bool = False
    """Whether the output is the first input in another shape. A `Factor` then passes through."""
    by_position: str = ""
    """The letters along which it has to be told where a slice lies, as a triangular mask has."""
    border: Border | None = None
    """Its axis has no letter. A `Factor` passes through, with other margins."""

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{','.join(self.outputs)}"

    def with_settings(self, shapes: Iterable[Shape]) -> "Axes":
        """Add inputs that configure the operation, such as a list of axes."""
        return self._replace(inputs=(*self.inputs, *(WHOLE * len(shape) for shape in shapes)))

    def with_border(self, place: int, given: Shape, made: Shape, before: Sequence[int]) -> "Axes":
        """Note the border of a pad or a crop, if it has a thin one along a single axis.

        `before` has the rows that are added at the start of each axis.
        """
        sizes = zip(given, made, before, strict=True)
        borders = [
            Border(place, a, first, new - old - first) for a, (old, new, first) in enumerate(sizes)
        ]
        match [each for each in borders if each.before or each.after]:
            case [(_, axis, first, last) as border] if first * last >= 0:
                if abs(first + last) * _THIN <= max(given[axis], made[axis]):
                    return self._replace(border=border)
        return self


class Factor(NamedTuple):
    """The part of an axis that is sliced.

    The axis is read as three, of `outer`, any and `inner` elements, and the middle one is cut. So
    positions can still be sliced after a reshape has joined them with the batch.
    """

    axis: int
    outer: int = 1
    inner: int = 1
    margins: tuple[int, int] = (0, 0)
    """How many of the loop's first and last rows this tensor lacks, having been cropped. Its slices
    hold other numbers in their place, which never reach a result."""

    def own_rows(self, length: int) -> int:
        """Return how many of a loop's rows the tensor has."""
        return length - sum(self.margins)

    def resized(self, shape: Shape, rows: int) -> Shape:
        """Return the shape of a slice of that many rows."""
        return (*shape[: self.axis], self.outer * rows * self.inner, *shape[self.axis + 1 :])

    def apart(self, shape: Shape, rows: int) -> tuple[Shape, int]:
        """Return a shape in which the factor is an axis of that many rows, and that axis."""
        outer, inner = ([size] if size > 1 else [] for size in (self.outer, self.inner))
        before = (*shape[: self.axis], *outer)
        return (*before, rows, *inner, *shape[self.axis + 1 :]), len(before)

    def around(self, shape: Shape) -> tuple[int, int]:
        """Return the products of the sizes before and after the sliced one."""
        before, after = math.prod(shape[: self.axis]), math.prod(shape[self.axis + 1 :])
        return before * self.outer, self.inner * after

    def regrouped(self, shape: Shape, other: Shape) -> "Factor | None":
        """Find the same factor after a reshape. None if it is spread over several axes there."""
        before, after = self.around(shape)
        for axis in range(len(other)):
            outer, left = divmod(before, math.prod(other[:axis]))
            inner, right = divmod(after, math.prod(other[axis + 1 :]))
            if not (left or right):
                return Factor(axis, outer, inner, self.margins)
        return None


@_cached
def elementwise(inputs: tuple[Shape, ...], output: Shape) -> Axes:
    """Label an operation whose inputs are broadcast by NumPy's rule."""
    letters = _LETTERS[: len(output)]
    return Axes(tuple(_aligned(shape, output, letters) for shape in inputs), (letters,))


@_cached
def along(ranks: tuple[int, ...], whole: tuple[int, ...]) -> Axes:
    """Label an operation that needs the axes `whole` at once, as a softmax or a concatenation does.

    `ranks` has one equal number for each input, and the output has that rank too.
    """
    letters = "".join(WHOLE if axis in whole else _LETTERS[axis] for axis in range(ranks[0]))
    return Axes((letters,) * len(ranks), (letters,))


@_cached
def reduction(rank: int, reduced: tuple[int, ...], keep: bool, combine: Combine | None) -> Axes:
    """Label a reduction. With `keep` its axes stay, and without `combine` they are never cut."""
    given, made = "", ""
    for axis, letter in enumerate(_LETTERS[:rank]):
        if axis not in reduced:
            given, made = given + letter, made + letter
            continue
        given += letter if combine else WHOLE
        if keep:
            made += WHOLE
    return Axes((given,), (made,), combine or "sum")


@_cached
def placed(given: Shape, output: Shape, places: tuple[int, ...]) -> Axes:
    """Label a transpose or a broadcast, in which input axis i becomes output axis `places[i]`."""
    letters = (
        _LETTERS[place] if size == output[place] else WHOLE
        for size, place in zip(given, places, strict=True)
    )
    return Axes(("".join(letters),), (_LETTERS[: len(output)],))


@_cached
def filled(rank: int, whole: tuple[int, ...] = ()) -> Axes:
    """Label an operation that makes an array from nothing, such as zeros, an iota or a draw.

    An iota needs the axis that it counts along `whole`. A draw is made from its slice's offset.
    """
    return along((rank,), whole)._replace(inputs=())


@_cached
def reshaped(given: Shape, output: Shape) -> Axes:
    """Label a reshape. An axis that is joined with others, or split, has no letter."""

    def keys(shape: Shape) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

    made = keys(output)
    shared = [key for key in keys(given) if key in made and min(key[0], key[1] - 1) > 0]
    letters = dict(zip(shared, _LETTERS, strict=False))

    def labels(shape: Shape) -> str:
        return "".join(letters.get(key, WHOLE) for key in keys(shape))

    return Axes((labels(given),), (labels(output),), regroups=True)


@_cached
def product(
    ranks: tuple[int, int], batch: tuple[Shape, Shape], contracted: tuple[Shape, Shape]
) -> Axes:
    """Label a product whose result has the batch axes, then the left and the right free ones."""
    fresh = iter(_LETTERS)
    left, right = ([next(fresh) for _ in range(rank)] for rank in ranks)
    for first, second in (*zip(*batch, strict=True), *zip(*contracted, strict=True)):
        right[second] = left[first]
    result = [left[axis] for axis in batch[0]]
    result += [letter for letter in left if letter not in right]
    result += [letter for letter in right if letter not in left]
    return Axes(("".join(left), "".join(right)), ("".join(result),))


@_cached
def einsum(equation: str, inputs: tuple[Shape, ...], output: Shape) -> Axes | None:
    """Label an einsum, with its ellipsis spelled out. None if it takes a diagonal."""
    left, _, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in _LETTERS if letter not in equation)
    sizes: dict[str, int] = {}

    def spelled(term: str, shape: Shape) -> str:
        count = len(shape) - len(term) + len("...")
        letters = term.replace("...", spare[:count][::-1])  # so that they align at the end
        for letter, size in zip(letters, shape, strict=True):
            sizes[letter] = max(sizes.get(letter, 0), size)
        return letters

    terms = [spelled(*pair) for pair in zip(left.split(","), inputs, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        return None
    given = (
        _aligned(shape, tuple(sizes[letter] for letter in term), term)
        for term, shape in zip(terms, inputs, strict=True)
    )
    return Axes(tuple(given), (spelled(result, output),))


def shared(ranks: Sequence[int], letters: Iterable[Sequence[int | None]]) -> Axes:
    """Label an operation of which only some axes are known, such as a convolution's batch.

    `ranks` are those of the inputs and, last, of the output. Each of `letters` gives the place of
    one axis in each of them, or None where they lack it.
    """
    labels = [[WHOLE] * rank for rank in ranks]
    for letter, places in zip(_LETTERS, letters, strict=False):
        for tensor, place in zip(labels, places, strict=True):
            if place is not None:
                tensor[place] = letter
    *inputs, output = map("".join, labels)
    return Axes(tuple(inputs), (output,))


def _aligned(shape: Shape, full: Shape, letters: str) -> str:
    """Give `shape` the last of `letters`, except where it is broadcast to a larger size."""
    start = len(full) - len(shape)
    return "".join(
        letters[start + axis] if size == full[start + axis] else WHOLE
        for axis, size in enumerate(shape)
    )
