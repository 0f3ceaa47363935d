"""Runs jobs side by side.

`ThreadPoolExecutor` refuses work once the main script has ended, while a thread may train on.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

THREADS = min(os.cpu_count() or 1, 8)


def in_parallel(jobs: Iterable[Callable[[], T]]) -> list[T]:
    """Return the jobs' results, or raise the first error. `jobs` is read on the caller's thread."""
    free, futures = threading.Semaphore(THREADS), list[Future[T]]()

    def run(job: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        finally:
            free.release()

    for job in jobs:
        free.acquire()
        futures.append(Future())
        threading.Thread(target=run, args=(job, futures[-1]), name="lowtide-job").start()
    return [future.result() for future in futures]
