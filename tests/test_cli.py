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


@pytest.mark.parametrize("option", [["--budget", "lots"], ["--steps", "0"]])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["demo", *option])
    assert stop.value.code == 2
    assert option[1] in capsys.readouterr().err


def test_demo(capsys, monkeypatch):
    monkeypatch.setattr(demo, "_BLOCKS", 1)
    assert main(["demo", "--steps", "2", "--budget", "40%"]) == 0
    out = capsys.readouterr().out
    assert int(re.search(r"measured peak.*\((\d+)%\)", out)[1]) < 60
    plain, limited = re.search(r"step 2\s+([\d.]+) #*\s+([\d.]+)", out).groups()
    assert float(limited) == pytest.approx(float(plain), rel=1e-2)
