import re

from processes import ROOT


def test_tensorflows_private_modules_are_imported_in_one_folder():
    private = re.compile(r"^\s*(from|import) tensorflow\.(python|core|compiler)", re.MULTILINE)
    users = {path.parent for path in ROOT.glob("src/**/*.py") if private.search(path.read_text())}
    assert users == {ROOT / "src/lowtide/backends/tensorflow/private"}


def test_pytorchs_private_modules_are_named_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[A-Za-z]")
    users = {path for path in ROOT.glob("src/**/*.py") if private.search(path.read_text())}
    assert users == {ROOT / "src/lowtide/backends/torch/private.py"}
