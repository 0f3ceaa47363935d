"""Which kind of segments PyTorch's caching allocator reserves on a GPU."""

import os
import re
from typing import Literal

# PyTorch 2.13 reads only the first of these that is set, even if that one is empty.
_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


def allocator_kind() -> Literal["caching", "expandable"]:
    """Return the kind of `Allocator` that the environment asks PyTorch for."""
    options = next((os.environ[name] for name in _VARIABLES if name in os.environ), "")
    choices = re.findall(r"(?:^|,)expandable_segments:(\w+)", "".join(options.split()))
    return "expandable" if choices[-1:] == ["True"] else "caching"
