"""Groups parameters, so that their gradients or updates are handed over a few at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_BUCKETS = 16
_LEAST_BUCKET_BYTES = 2**20


def in_buckets(items: Sequence[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield runs of neighbours that are large enough to be worth a call of their own."""
    least = max(_LEAST_BUCKET_BYTES, sum(map(size_of, items)) // _BUCKETS)
    bucket: list[Item] = []
    for item in items:
        if bucket and sum(map(size_of, bucket)) + size_of(item) > least:
            yield bucket
            bucket = []
        bucket.append(item)
    if bucket:
        yield bucket
