# Triton reads annotations as part of its language, and its package is untyped.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, import-untyped, import-not-found"
"""What the device can do at best: read memory, and multiply dense matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .results import Ceilings
from .timing import Replay, Work

_READ_VALUES = 8192
_FIRST_WITH_FP8 = (8, 9)


@triton.jit
def _read_kernel(memory, sums, count: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(memory + block * count + tl.arange(0, count))))


def read_all(memory: Tensor) -> Tensor:
    """Partial sums of `memory`, whose length is a multiple of 8192."""
    sums = memory.new_empty(len(memory) // _READ_VALUES)
    _read_kernel[(len(sums),)](memory, sums, _READ_VALUES, num_warps=8)
    return sums


def measure_ceilings(device: torch.device, read_bytes: int = 1 << 32, side: int = 8192) -> Ceilings:
    def us(work: Work) -> float:
        return Replay([work] * 2, device).us()

    # Random data, since zeros draw less power and so run at a higher clock.
    random = torch.Generator(device).manual_seed(0)
    memory = torch.rand(read_bytes // 4, device=device, generator=random)
    read_us = us(lambda: read_all(memory))

    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device, generator=random)
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    one = torch.ones((), device=device)
    gemm_us = {"bf16": us(lambda: a @ b.T)}
    if torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8:
        gemm_us["fp8"] = us(
            lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True)
        )
    tflops = {name: 2 * side**3 / time / 1e6 for name, time in gemm_us.items()}
    return Ceilings(read_bytes / read_us / 1e6, tflops)
