"""The suite `sglang`, which runs SGLang's own layer, without its compiled kernels."""

import importlib.util
import os
from unittest import mock

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ["SGLANG_USE_MOEKERN"] = "1"
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # else an import compiles an extension
    # If it saw a GPU now, SGLang would import those kernels.
    with mock.patch("torch.cuda.is_available", return_value=False):
        importlib.import_module("sglang.srt.layers.moe.fused_moe_triton.layer")
