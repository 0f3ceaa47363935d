import numpy as np
import pytest
from processes import run_page


@pytest.mark.costly
def test_the_page_on_backends_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_page("backends.md")
    assert "(budget 16.0 MiB)" in capsys.readouterr().err
    assert all(np.any(gradient) for gradient in names["gradients"])
    assert (names["state"].step, names["adam"].step[...], names["moments"][0].count) == (1, 1, 1)
