import importlib
import os

import pytest

# TensorFlow reads these when it is imported. Only oneDNN's allocator reports a peak on a CPU.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["KERAS_BACKEND"] = "tensorflow"


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Measured rates go to a folder of the test run, not to the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["keras", "tf_keras"])
def library(request):
    """Each Keras package in turn."""
    return importlib.import_module(request.param)
