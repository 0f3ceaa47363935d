"""What an operation computes, and what follows from that for any framework.

A backend's table gives each of its operations one of these kinds. Fusion, the bytes that a kernel
reads and the work for each element are then looked up here.
"""

from typing import Literal, NamedTuple

Kind = Literal[
    "view",  # the same elements under other indices: a reshape, a transpose, a broadcast
    "slice",  # a regular part of its input
    "shape",  # depends only on its input's shape
    "elementwise",  # one or two instructions for each element
    "sum",  # adds tensors of one shape
    "division",  # or a square root
    "transcendental",  # exp, tanh, erf and the like
    "random",  # numbers from a key
    "reindex",  # padding or reversing
    "reduce",
    "softmax",  # or a cross-entropy that is fused with one
    "concat",  # joins its inputs along `Op.axis`
    "copy",
    "cut",  # a copy that the user has chosen to keep
    "pack",  # a mask into bits, along its last axis
    "unpack",
    "gather",
    "match",  # looks in one input for the elements of another, as max pooling's gradient may
    "product",  # a matrix product, a convolution, or a kernel that is built on them
    "collective",  # a transfer between devices
    "call",  # a loop, a branch or a function that may hold products
    "barrier",  # between a forward and a backward pass that are separate programs
    "opaque",  # anything else
]

Fusion = Literal["", "view", "cheap", "expensive", "end"]
"""What a fusing compiler does with an operation. A "view" only indexes, inside any user. "cheap"
and "expensive" ones work element by element inside their users' loops, a cheap one in each of
several. An "end", such as a reduction, takes those into its own loop."""


class Traits(NamedTuple):
    fusion: Fusion = ""
    reads: Literal["all", "part", "nothing"] = "all"
    """Of its inputs. A part is as large as the results."""
    functions: int = 0
    """Transcendental values for each element of the result."""
    draws: int = 0
    """Random numbers for each element of the result."""
    heavy: bool = False
    """Whether `recompute="cheap"` forbids repeating it."""


TRAITS: dict[Kind, Traits] = {
    "view": Traits("view"),
    "slice": Traits("view", reads="part"),
    "shape": Traits("view", reads="nothing"),
    "elementwise": Traits("cheap"),
    "sum": Traits("cheap"),
    "division": Traits("expensive"),
    "transcendental": Traits("expensive", functions=1),
    "random": Traits("expensive", draws=1),
    "reindex": Traits("expensive"),
    "reduce": Traits("end"),
    "softmax": Traits("end", functions=1),
    "concat": Traits("end"),
    "copy": Traits("end"),
    "cut": Traits("end"),
    "pack": Traits("end"),
    "unpack": Traits("expensive"),
    "gather": Traits(reads="part"),
    "match": Traits(),
    "product": Traits(heavy=True),
    "collective": Traits(heavy=True),
    "call": Traits(heavy=True),
    "barrier": Traits(),
    "opaque": Traits(),
}


def by_name(table: dict[Kind, str]) -> dict[str, Kind]:
    """Turn a backend's table, which lists names with spaces between them, into a look-up."""
    return {name: kind for kind, names in table.items() for name in names.split()}
