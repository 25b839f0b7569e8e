"""Two processes on the CPU, with vLLM's own groups and collectives over gloo."""

import itertools
from unittest import mock

import pytest
import torch
from server_checkpoints import SCHEMES, Checkpoint
from vllm.distributed import get_ep_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm_layers import DEVICE, Block, new_config, own_routing, ranks_started

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="vLLM runs on the one GPU")
RANKS = 2
TENSOR = {"tensor_parallel_size": RANKS}
EXPERT = TENSOR | {"enable_expert_parallel": True}


def on_ranks(folder, work, **parallel):
    def main(rank):
        options = dict(parallel)
        if "data_parallel_size" in options:
            options["data_parallel_rank"] = rank
        torch.set_num_threads(1)
        with ranks_started(folder, rank, RANKS, **options):
            work(rank, lambda: new_config(**options))

    # Forks, since importing vLLM takes longer than the tests.
    torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")


@pytest.mark.parametrize("parallel", [TENSOR, EXPERT], ids=["tensor", "expert"])
def test_every_format_is_shared_out(parallel, tmp_path):
    def work(rank, config):
        for scheme, routing in zip(SCHEMES, itertools.cycle([None, own_routing])):
            if scheme == "gptq-wna16" and parallel is EXPERT:
                continue  # vLLM's loader fails on its zero points
            block = Block(Checkpoint(scheme, width=256), config(), custom_routing_function=routing)
            moe = block.experts.moe_config
            assert moe.num_local_experts * moe.intermediate_size_per_partition == 4 * 256
            block.check()

    on_ranks(tmp_path, work, **parallel)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_shards_that_split_a_block_of_scales(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)

    def work(rank, config):
        for scheme, width in ("fp8", 128), ("fp8", 384), ("gptq", 384):
            block = Block(Checkpoint(scheme, width=width), config())
            block.check()
            block.reload(Checkpoint(scheme, width=width, seed=1))
            block.check()

    on_ranks(tmp_path, work, **TENSOR)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_ranks_with_tokens_of_their_own(expert_parallel, tmp_path, monkeypatch):
    """On the CPU vLLM lacks the collectives for unequal batches, so these are equal."""

    def gather(group, tensors, dim, sizes):
        return [group.all_gather(tensor, dim) for tensor in tensors]

    def scatter(group, tensor, dim, sizes):
        return group.all_reduce(tensor.clone()).chunk(RANKS)[group.rank_in_group]

    monkeypatch.setattr(CpuCommunicator, "all_gatherv", gather)
    monkeypatch.setattr(CpuCommunicator, "reduce_scatterv", scatter)

    def work(rank, config):
        for scheme in "bf16", "fp8", "nvfp4":
            block = Block(Checkpoint(scheme, width=256), config())
            x, logits = block.batch(seed=rank)
            output = block(x, logits, num_tokens_across_dp=torch.tensor([len(x)] * RANKS))
            assert block.is_ours and not block.method.is_monolithic
            assert block.error(output, x, logits) < block.checkpoint.bound

    on_ranks(tmp_path, work, data_parallel_size=RANKS, enable_expert_parallel=expert_parallel)


def test_the_load_balancer_moves_experts_between_ranks(tmp_path, monkeypatch):
    """On the CPU vLLM maps no ids, so the logits name the slots."""
    monkeypatch.setattr(torch.accelerator, "current_stream", mock.Mock())  # which it waits for

    def work(rank, config):
        for scheme in "bf16", "fp8", "nvfp4", "awq":
            block = Block(Checkpoint(scheme), config())
            assert block.is_ours and not block.method.is_monolithic
            weights = [list(block.experts.get_expert_weights())]
            buffers = [torch.empty_like(rows) for rows in weights[0]]
            group = get_ep_group()
            old, new = torch.arange(8)[None], torch.tensor([[6, 1, 7, 0, 3, 5, 2, 4]])
            communicator = create_eplb_communicator(group, "torch_gloo", weights, buffers)
            rearrange_expert_weights_inplace(
                old, new, weights, buffers, group.cpu_group, communicator
            )
            x, logits = block.batch()
            assert block.error(block(x, logits[:, new[0]]), x, logits) < block.checkpoint.bound

    on_ranks(tmp_path, work, **EXPERT, enable_eplb=True)
