import importlib.util
import os

import moekern
import numpy as np
import pytest
import torch

# Without a GPU, Triton's interpreter runs the kernels. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure() -> None:
    if os.environ.get("MOEKERN_TEST_REQUIRE_GPU") == "1":
        if not torch.cuda.is_available():
            raise pytest.UsageError("a GPU is required, but torch sees no GPU")
        moekern.Context("cuda")  # raises if the library cannot use it


@pytest.fixture(scope="session")
def runnable_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM's files are not installed")
    if not torch.cuda.is_available() and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("there is no GPU, and Triton 3.6 cannot interpret loops under NumPy 2.4")
