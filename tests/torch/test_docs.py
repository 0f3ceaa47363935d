"""The examples for PyTorch in the manual. They are marked `py`, and all others `python`."""

import pytest
from processes import code_blocks


@pytest.mark.parametrize("page", ["pytorch.md", "guide.md", "migrating.md"])
def test_a_page_runs_and_plans(page, capsys):
    names = {}
    exec("\n".join(code_blocks(page, "py")), names)
    assert "estimated peak" in capsys.readouterr().err
    assert all(each.grad.any() for each in names["model"].parameters())
