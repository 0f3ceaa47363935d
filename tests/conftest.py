"""Chooses the tests of a run. Keras has one backend in a process, so each backend has a run.

| Run | Tests |
|---|---|
| `pytest --backend none` | the folders that mirror the source, with no framework importable |
| `pytest --backend NAME` | `conformance`, `released` and the folder `NAME` |
| `pytest` | those of `none` and of `tensorflow` together |

Without `--all`, the markers in pyproject.toml leave cases out. The commit decides which.
"""

import gc
import os
import subprocess
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

_COSTLY_EVERY = 4  # commits
_TESTS = Path(__file__).parent
_BACKENDS = sorted(path.stem for path in _TESTS.glob("support/adapters/[!_]*.py"))
_DEFAULT_BACKEND = "tensorflow"
_FRAMEWORKS = (*_BACKENDS, "keras", "tf_keras", "transformers")
_FOR_EVERY_BACKEND = ("conformance", "released")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["none", *_BACKENDS])
    parser.addoption("--all", action="store_true", help="run slow tests, and sampled ones in full")
    parser.addoption("--sample", type=int, help="which costly cases run; default: by the commit")
    parser.addoption(
        "--one-program", action="store_true", help="give every compiled plan the form of a GPU's"
    )
    parser.addoption(
        "--force-slices",
        action="store_true",
        help="slice every planned step wherever that is legal",
    )


def _commit_number(root):
    """It grows with each commit, so every case has its turn. An exported tree has 0."""
    if not (root / ".git").exists():
        return 0
    return int(subprocess.check_output(["git", "rev-list", "--count", "HEAD"], cwd=root))


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("all"):
        terminalreporter.write_line(f"costly cases were chosen with --sample {_sample()}")


def _sample():
    return int(os.environ["LOWTIDE_TEST_SAMPLE"])


class _Uninstalled:
    """Refuses to import some packages. SciPy fails if it finds None for torch in `sys.modules`."""

    def __init__(self, *names):
        self._names = names

    def find_spec(self, name, path=None, target=None):
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def pytest_configure(config):
    chosen = config.getoption("sample")
    if not hasattr(config, "workerinput"):  # workers inherit it, so that all collect the same
        number = _commit_number(config.rootpath) if chosen is None else chosen
        os.environ["LOWTIDE_TEST_SAMPLE"] = str(number)
    backend = config.getoption("backend") or _DEFAULT_BACKEND
    if backend == "none":
        sys.modules.update(dict.fromkeys(_FRAMEWORKS))  # as if they were not installed
        return
    os.environ["KERAS_BACKEND"] = backend
    # TensorFlow reads these when it is imported. Only oneDNN's allocator reports a peak on a CPU.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # to compile quickly
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # the CUDA compiler alone makes no GPU
    if backend == "torch":
        os.environ.setdefault("HF_HUB_OFFLINE", "1")
        if hasattr(config, "workerinput"):  # the workers already take a core each
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    else:
        sys.meta_path.insert(0, _Uninstalled("torch", "transformers"))
    if backend != "tensorflow":
        os.environ["JAX_NUM_CPU_DEVICES"] = "2"
        sys.modules["tensorflow"] = None  # as if it were not installed
        import process_meter

        process_meter.give_back_large_blocks()


def _belongs_to_run(folder, backend):
    if folder in _BACKENDS:
        return folder == (backend or _DEFAULT_BACKEND)
    if folder in _FOR_EVERY_BACKEND:
        return backend != "none"
    return backend in (None, "none")


def pytest_ignore_collect(collection_path, config):
    if not collection_path.match("test_*.py"):
        return None
    folder = collection_path.relative_to(_TESTS).parts[0]
    return None if _belongs_to_run(folder, config.getoption("backend")) else True


def _mark_for_this_backend(item):
    """Skip a case that needs what the backend lacks, and expect a known fault to fail."""
    for marker in item.iter_markers("needs"):
        import framework

        if missing := [ability for ability in marker.args if not framework.has(ability)]:
            item.add_marker(pytest.mark.skip(f"{framework.BACKEND} lacks {missing[0]}"))
    for marker in item.iter_markers("fails_on"):
        backend, fault = marker.args
        if backend == os.environ["KERAS_BACKEND"]:
            item.add_marker(pytest.mark.xfail(reason=fault, strict=True))


def _is_left_out(item, siblings):
    """Of a sampled test, one case runs, or every nth. Its name and the sample decide which."""
    turn = zlib.crc32(item.originalname.encode()) + _sample()
    if item.get_closest_marker("costly"):
        turn, wait = divmod(turn, _COSTLY_EVERY)
        if wait:
            return True
    if item.get_closest_marker("rotates"):
        turn, place = divmod(turn, len(_BACKENDS))
        if _BACKENDS[place] != os.environ["KERAS_BACKEND"]:
            return True
    if (sample := item.get_closest_marker("sample")) is None:
        return item.get_closest_marker("slow") is not None
    siblings = [case for case in siblings if not case.get_closest_marker("skip")] or siblings
    if "every" not in sample.kwargs:  # a single case is for Keras 3, which most users have
        siblings = [case for case in siblings if "tf_keras" not in case.name] or siblings
    if item not in siblings:
        return True
    every = sample.kwargs.get("every", len(siblings))
    return (turn + siblings.index(item)) % every != 0


def pytest_collection_modifyitems(config, items):
    for item in items:
        _mark_for_this_backend(item)
    if not config.getoption("all"):
        cases = defaultdict(list)
        for item in items:
            cases[item.function].append(item)
        left_out = {item for item in items if _is_left_out(item, cases[item.function])}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    gc.freeze()  # each collection would otherwise walk all that the frameworks have imported


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Measured rates go to a folder of the test run, not to the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def one_program(monkeypatch):
    """Compiled plans run as one program, as on a GPU. A CPU then keeps results, but no budget."""
    monkeypatch.setattr("lowtide.runtime.one_program.is_used", lambda on_gpu: True)
    monkeypatch.setattr("lowtide.transforms.function.watch_for", lambda *_: None)


@pytest.fixture
def forced_slices(monkeypatch):
    from forced_slices import force_slices

    force_slices(monkeypatch)


@pytest.fixture(autouse=True)
def _chosen_form(request):
    if request.config.getoption("force_slices"):
        request.getfixturevalue("forced_slices")
    if request.config.getoption("one_program"):
        request.getfixturevalue("one_program")


@pytest.fixture(params=["keras", pytest.param("tf_keras", marks=pytest.mark.needs("tf_keras"))])
def library(request):
    """Each Keras package in turn."""
    return pytest.importorskip(request.param)  # TensorFlow 2.15 has Keras 2 as keras
