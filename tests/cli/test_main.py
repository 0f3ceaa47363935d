import re
import subprocess
import sys

import pytest

from lowtide.cli import demo, main


def test_importing_loads_no_framework():
    code = (
        "import sys, lowtide, lowtide.cli; [getattr(lowtide, name) for name in lowtide.__all__];"
        "print({'tensorflow', 'keras', 'tf_keras', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def without_frameworks(*words):
    """Run the command as if no framework were installed."""
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'tf_keras', 'jax']));"
        "from lowtide.cli import main; sys.exit(main())"
    )
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


@pytest.mark.parametrize("words", ["--help", "--version", "plan --help", "demo --help"])
def test_help_needs_no_framework(words):
    done = without_frameworks(*words.split())
    assert (done.returncode, done.stderr) == (0, "")
    assert "lowtide" in done.stdout


@pytest.mark.parametrize("words", ["demo --backend tensorflow", "plan ResNet50"])
def test_a_missing_framework_is_answered_with_the_install_command(words):
    done = without_frameworks(*words.split())
    assert done.returncode == 1
    assert re.fullmatch(r"lowtide: error: .* pip install tensorflow keras\n", done.stderr)


def test_an_unforeseen_error_has_no_traceback_either(capsys, monkeypatch):
    monkeypatch.setattr(demo, "run", lambda arguments: {}["key"])
    assert main(["demo"]) == 1
    assert capsys.readouterr().err.startswith("lowtide: error: KeyError: 'key'\nAdd --debug")


def test_debug_lets_the_exception_through():
    with pytest.raises(FileNotFoundError):
        main(["plan", "missing.keras", "--debug"])


@pytest.mark.parametrize(
    "words",
    [
        "demo --budget lots",
        "demo --steps 1",
        "demo --backend mxnet",
        "plan m.keras --batch-size 0",
        "plan m.keras --input-shape None,3",
        "plan m.keras --html no/such/folder.html",
        "plan m.keras --html m.keras",
    ],
)
def test_bad_options(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words.split())
    assert stop.value.code == 2
    assert repr(words.split()[-1]) in capsys.readouterr().err
