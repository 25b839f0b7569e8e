import functools
import importlib.util
import os

import moekern
import pytest
import record_granite
from array_kinds import NumpyArrays, TorchArrays
from moekern.__main__ import main

# Ranks that are streams wait for each other, so they must not share a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@functools.cache
def why_no_gpu():
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    torch.cuda.synchronize()  # starts CUDA once, so that the context below does not stop it again
    try:
        moekern.Context("cuda")
    except moekern.Error as error:
        if error.status != moekern.Status.UNAVAILABLE:
            raise
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        moekern.version()  # a missing library is a failure, not a missing GPU
        if reason := why_no_gpu():
            if os.environ.get("MOEKERN_TEST_REQUIRE_GPU") == "1":
                pytest.fail(f"a GPU is required, but {reason}", pytrace=False)
            pytest.skip(reason)


def pytest_runtest_teardown(item):
    """The benchmark moves its thread to a stream of its own, which later tests must not inherit."""
    if item.get_closest_marker("cuda") and not why_no_gpu():
        cuda = importlib.import_module("torch").cuda
        cuda.set_stream(cuda.default_stream())


CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["numpy", "cpu", CUDA])
def arrays(request):
    return NumpyArrays() if request.param == "numpy" else TorchArrays(request.param)


@pytest.fixture(params=["cpu", CUDA])
def tensors(request):
    return TorchArrays(request.param)


@pytest.fixture
def gpu():
    return TorchArrays("cuda")


@pytest.fixture
def command(capsys):
    """Runs a line of `moekern`, and gives its status, output and errors."""

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def granite():
    """The float32 model and its tokenizer. Tests leave the model as they found it."""
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    try:
        return record_granite.load_model()
    except OSError as reason:
        pytest.skip(f"{record_granite.MODEL} cannot be had: {reason}")
