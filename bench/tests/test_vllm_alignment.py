"""vLLM's Triton GEMM on moekern's alignment: on a GPU, or else in Triton's interpreter."""

import moekern
import pytest
import torch

tl = pytest.importorskip("triton.language")

from bench.peers import vllm_triton  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The kernel is compiled for its top-k and tiles, so all cases share one compilation.
TOP_K, BLOCK, EXPERTS, ROWS, COLUMNS = 4, 16, 24, 48, 64
TILES = {"BLOCK_SIZE_M": BLOCK, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 4}
UNWRITTEN = 1000.0


@pytest.fixture(scope="module")
def vllm(runnable_vllm):
    return vllm_triton.load_functions("no card")


def vllm_buffers(routes, pad_sorted_ids):
    """Of the lengths that vLLM's moe_align_block_size allocates, holding values it never writes."""
    length = routes + EXPERTS * (BLOCK - 1)
    if pad_sorted_ids:
        length += -length % BLOCK
    if routes < EXPERTS:
        length = min(length, routes * BLOCK)
    sizes = (length, -(-length // BLOCK), 1)
    return [torch.full((size,), -7, dtype=torch.int32, device=DEVICE) for size in sizes]


def small_integers(random, *size):
    """Their products and sums are exact in fp16."""
    return torch.randint(-3, 4, size, generator=random).float()


@pytest.mark.parametrize("map_mode", [None, "blocks", "ids"])
@pytest.mark.parametrize(
    ("tokens", "id_dtype", "pad_sorted_ids"),
    [
        (1, torch.int32, False),
        (5, torch.int64, False),
        (67, torch.int32, True),
        (5003 if ON_GPU else 131, torch.int64, False),
    ],
)
def test_vllm_gemm_runs_on_our_alignment(vllm, tokens, id_dtype, pad_sorted_ids, map_mode):
    random = torch.Generator().manual_seed(tokens)
    # Uneven loads leave some experts empty and give others several blocks.
    loads = torch.rand(EXPERTS, generator=random) ** 3
    ids = loads.expand(tokens, -1).multinomial(TOP_K, generator=random)
    # Half of the experts are local, in a shuffled order; the first route is, and the second not.
    expert_map = torch.arange(EXPERTS)
    if map_mode:
        priority = torch.rand(EXPERTS, generator=random)
        priority[ids[0, :2]] = torch.tensor([-1.0, 2.0])
        ranks = priority.argsort().argsort()
        expert_map = torch.where(ranks < EXPERTS // 2, ranks, -1)
    x = small_integers(random, tokens, COLUMNS)
    weights = small_integers(random, int(expert_map.max()) + 1, ROWS, COLUMNS)

    options = {}
    if map_mode:
        options = {"expert_map": expert_map.to(DEVICE, torch.int32), "map_mode": map_mode}
    buffers = vllm_buffers(ids.numel(), pad_sorted_ids)
    moekern.align(ids.to(DEVICE, id_dtype), EXPERTS, BLOCK, out=buffers, **options)
    out = torch.full((tokens, TOP_K, ROWS), UNWRITTEN, dtype=torch.float16, device=DEVICE)
    vllm.invoke_fused_moe_triton_kernel(
        x.to(out),
        weights.to(out),
        out,
        None,
        None,
        None,
        *buffers,
        mul_routed_weight=False,
        top_k=TOP_K,
        config=TILES,
        compute_type=tl.float16,
        use_fp8_w8a8=False,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
    )

    local = expert_map[ids]
    expected = torch.einsum("tc,erc->ter", x, weights)[torch.arange(tokens)[:, None], local]
    # The kernel zeroes the rows of a block labelled -1, and never sees routes that are left out.
    expected[local < 0] = 0 if map_mode == "blocks" else UNWRITTEN
    assert torch.equal(out.cpu().float(), expected)
