import subprocess
import sys
import threading
from functools import partial

import pytest

from lowtide.threads import THREADS, in_parallel

AFTER_THE_SCRIPT = """
import threading
from lowtide.threads import in_parallel

def later():
    threading.main_thread().join()
    print(in_parallel([int, str]))

threading.Thread(target=later).start()
"""


def test_jobs_run_at_once_and_their_results_keep_their_order():
    together = threading.Barrier(THREADS, timeout=30)

    def job(number):
        together.wait()
        return number

    numbers = range(3 * THREADS)
    assert in_parallel(partial(job, number) for number in numbers) == list(numbers)


def test_a_jobs_error_reaches_the_caller():
    with pytest.raises(ValueError, match="seven"):
        in_parallel([int, partial(int, "seven"), int])


def test_jobs_run_for_a_thread_that_outlives_the_script():
    printed = subprocess.check_output([sys.executable, "-c", AFTER_THE_SCRIPT], text=True)
    assert printed == "[0, '']\n"
