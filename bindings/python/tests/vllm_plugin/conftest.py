"""The suite `vllm`, which runs vLLM's own layer on the GPU if there is one, and else on the CPU."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    import torch

    os.environ |= {
        "VLLM_TARGET_DEVICE": "cuda" if torch.cuda.is_available() else "cpu",
        "VLLM_USE_MOEKERN": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # else an import compiles an extension
    }


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from vllm_layers import ranks_started

    with ranks_started(tmp_path_factory.mktemp("ranks")):
        yield


@pytest.fixture
def log(monkeypatch):
    """The plugin's warnings."""
    from moekern.vllm import _choice
    from vllm import logger

    lines = []
    monkeypatch.setattr(_choice._logger, "handlers", [])
    monkeypatch.setattr(_choice._logger, "handle", lambda record: lines.append(record.getMessage()))
    monkeypatch.setattr(_choice, "_first_layer_left", {})
    monkeypatch.setattr(_choice._logger, "info_once", lambda *arguments: None)
    logger._print_warning_once.cache_clear()
    return lines
