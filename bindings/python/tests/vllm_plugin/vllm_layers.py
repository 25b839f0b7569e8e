"""vLLM's MoE layer, built, loaded and run as its models and loaders do."""

import contextlib
import copy
import inspect
from types import SimpleNamespace
from unittest import mock

import moekern.vllm
import torch
from server_checkpoints import relative_error
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload import layerwise, lifecycle
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

DEVICE = torch.device("cpu" if current_platform.is_cpu() else "cuda:0")
TOP_K = 2
_MODEL_CONFIG = SimpleNamespace(dtype=torch.bfloat16, word_embeddings_untied_by_checkpoint=False)

moekern.vllm.register()


def new_config(**parallel):
    # On the CPU this demands Triton's CPU back end, which a layer does not use.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = VllmConfig()
    vars(config.parallel_config).update(parallel)
    return config


@contextlib.contextmanager
def ranks_started(folder, rank=0, ranks=1, **parallel):
    config = new_config(**parallel)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks
    )
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(ranks, rank, local_rank=0, backend="gloo")
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
    init_workspace_manager(DEVICE)
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def quantization_of(scheme):
    if scheme.config is None:
        return None
    name = scheme.quantization or scheme.config["quant_method"]
    return get_quantization_config(name).from_config(copy.deepcopy(scheme.config))


def own_routing(hidden_states, gating_output, topk, renormalize):
    """A model's own function, so vLLM routes and moekern gets ids."""
    weights, ids = gating_output.float().softmax(dim=1).topk(topk)
    return weights / weights.sum(dim=1, keepdim=True), ids.int()


def only_the_best(logits):
    """The others add nothing to a softmax, so its bits do not depend on the experts' order."""
    return logits.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -1e4)


class Block(torch.nn.Module):
    def __init__(self, checkpoint, config=None, load=True, **options):
        super().__init__()
        self.config, self.checkpoint = config or new_config(), checkpoint
        self.options = {"top_k": TOP_K, "prefix": "layers.0.experts"} | options
        self.options.setdefault("quant_config", quantization_of(checkpoint.scheme))
        with set_current_vllm_config(self.config), DEVICE:
            self.experts = FusedMoEFactory(
                num_experts=checkpoint.experts,
                hidden_size=checkpoint.hidden,
                intermediate_size=checkpoint.width,
                params_dtype=checkpoint.dtype,
                has_bias=bool(checkpoint.biases),
                **self.options,
            )
            layerwise.record_metadata_for_reloading(self)
        if load:
            self.load_weights(checkpoint.tensors.items())
            self.finish_loading()

    @property
    def routed(self):
        return self.experts.routed_experts

    @property
    def method(self):
        return self.routed.quant_method

    @property
    def is_ours(self):
        return type(self.method).__module__.startswith("moekern.")

    def load_weights(self, tensors):
        return {f"experts.{name}" for name in self.experts.load_weights(tensors)}

    def finish_loading(self):
        with set_current_vllm_config(self.config):
            layerwise.finalize_layerwise_processing(self, _MODEL_CONFIG)
            process_weights_after_loading(self, _MODEL_CONFIG, DEVICE)

    def reload(self, checkpoint):
        self.checkpoint = checkpoint
        with set_current_vllm_config(self.config):
            lifecycle.start_reload(self)
            self.load_weights(checkpoint.tensors.items())
            lifecycle.finish_reload(self, _MODEL_CONFIG, DEVICE)

    def roll_experts(self, shift):
        """Moves them as vLLM's load balancer does."""
        for rows in self.experts.get_expert_weights():
            rows = rows.data.view(torch.uint8)
            rows.copy_(rows.roll(shift, 0))

    def batch(self, tokens=37, seed=1):
        random = torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, self.checkpoint.hidden, generator=random)
        logits = torch.randn(tokens, self.checkpoint.experts, generator=random)
        return x.to(DEVICE, self.checkpoint.dtype), logits.to(DEVICE)

    def forward(self, x, logits, **context):
        with set_forward_context(None, self.config, num_tokens=len(x), **context):
            return self.experts(x, logits)

    def routes(self, x, logits):
        """Weights and ids, from vLLM's router in plain torch."""
        known = inspect.signature(CPURouter).parameters
        options = {key: value for key, value in self.options.items() if key in known}
        router = CPURouter(global_num_experts=self.checkpoint.experts, **options)
        return router.select_experts(x, logits)

    def error(self, output, x, logits, **options):
        exact = self.checkpoint.reference(x, *self.routes(x, logits), **options)
        return relative_error(output, exact)

    def check(self, **options):
        x, logits = self.batch()
        assert self.is_ours
        error = self.error(self(x, logits), x, logits, **options)
        assert error < self.checkpoint.bound, f"{self.checkpoint.scheme} is off by {error}"


def bytes_held(module):
    """The memory of its parameters, and of the arrays that moekern's layer keeps."""
    kept = module.method.moe_kernel.fused_experts.layer._arrays
    memories = [tensor.untyped_storage() for tensor in (*module.parameters(), *kept)]
    return sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())
