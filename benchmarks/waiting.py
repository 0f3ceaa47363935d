"""Times `lowtide plan` against a script that builds the model and takes one plain step at batch 1.

python benchmarks/waiting.py [--rounds 3]

Each is a fresh process. The command runs with nothing cached, and then once more with its cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

COMMAND = ["-m", "lowtide", "plan", "ResNet50", "--batch-size", "32", "--budget", "2GB"]
SCRIPT = """
import keras, numpy as np
model = keras.applications.ResNet50(weights=None)
model.compile("adam", "sparse_categorical_crossentropy")
model.train_on_batch(np.zeros((1, 224, 224, 3), "float32"), np.zeros(1, "int32"))
print("done")
"""


def seconds(arguments, cache):
    """Return how long a process takes to print its first line, and to end."""
    environment = {**os.environ, "XDG_CACHE_HOME": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], env=environment, **pipes) as process:
        process.stdout.readline()
        first = time.perf_counter() - began
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"python {' '.join(arguments)} has failed.")
    return first, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    times = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as cache:
            times["one plain step"].append(seconds(["-c", SCRIPT], cache))
            times["`lowtide plan`, nothing cached"].append(seconds(COMMAND, cache))
            times["`lowtide plan` again"].append(seconds(COMMAND, cache))
    medians = {k: [statistics.median(c) for c in zip(*v, strict=True)] for k, v in times.items()}
    print("| | First answer | Whole run | Of the plain step's |\n|---|--:|--:|--:|")
    for label, (first, whole) in medians.items():
        ratio = whole / medians["one plain step"][1]
        print(f"| {label} | {first:.0f} s | {whole:.0f} s | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
