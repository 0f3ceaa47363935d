"""Keeps the answers of the search on disk, so that the next run of a step need not search.

An entry is named after its question, the graph and the planner's own source. The graph's costs and
allocator stand for the device, and its operations for the framework's version. So an entry that is
out of date is never found, and a damaged one fails the checksum of its compression.
"""

import gzip
import json
import os
import zlib
from contextlib import suppress
from dataclasses import fields
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import xxhash

from lowtide.caches import cache_folder, store
from lowtide.graph import Graph, Op, Value

FORMAT_VERSION = 1

_FEWEST_OPERATIONS = 500  # a smaller graph is planned at once
_MOST_BYTES = 64 * 2**20
# Names differ from one model of a process to the next, and the search reads none of these.
_UNREAD = ("name", "source", "members", "axes", "work", "loop")
_of_op = attrgetter(*(each.name for each in fields(Op) if each.name not in _UNREAD))
_of_value = attrgetter(*(each.name for each in fields(Value)))


class Archive:
    """The answers for one graph. `means` is all else that they depend on."""

    def __init__(self, graph: Graph, means: object) -> None:
        is_off = os.environ.get("LOWTIDE_KEEP_PLANS") == "0"
        self._is_used = len(graph.ops) >= _FEWEST_OPERATIONS and not is_off
        self._subject = _digest(_source(), means, _digest_of(graph)) if self._is_used else ""

    def get(self, question: str) -> dict[str, Any] | None:
        """Return the answer on record, if there is one and it is whole."""
        if not self._is_used:
            return None
        path = self._path(question)
        with suppress(OSError, EOFError, zlib.error, ValueError, TypeError, KeyError):
            record = json.loads(gzip.decompress(path.read_bytes()))
            if (record["version"], record["name"]) == (FORMAT_VERSION, path.name):
                with suppress(OSError):
                    path.touch()  # the entries that were used longest ago go first
                return dict(record["answer"])
        return None

    def put(self, question: str, answer: dict[str, Any]) -> None:
        if not self._is_used:
            return
        path = self._path(question)
        record = {"version": FORMAT_VERSION, "name": path.name, "answer": answer}
        store(path, gzip.compress(json.dumps(record).encode(), compresslevel=1))
        _trim(path.parent)

    def _path(self, question: str) -> Path:
        return cache_folder() / "plans" / f"{_digest(self._subject, question)}.json.gz"


def _digest_of(graph: Graph) -> str:
    if "digest" not in graph.derived:
        loops = (op.loop for op in graph.ops if op.loop)
        graph.derived["digest"] = _digest(
            list(map(_of_value, graph.values)),
            list(map(_of_op, graph.ops)),
            [(loop.slice_bytes, [op.fixed_scratch for op in loop.ops]) for loop in loops],
            (graph.inputs, graph.outputs, graph.allocator),
        )
    return str(graph.derived["digest"])


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@cache
def _source() -> str:
    """Return a digest of the planner, which changes with any version of it."""
    package = Path(__file__).parents[1]
    files = (path for name in ("graph", "planning") for path in (package / name).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(files)))


def _trim(folder: Path) -> None:
    """Delete the oldest entries until the rest are few enough."""
    with suppress(OSError):  # another process may be doing the same
        entries = [(path.stat(), path) for path in folder.glob("*.json.gz")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES:
                path.unlink()
