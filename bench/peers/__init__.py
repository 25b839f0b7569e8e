"""Other implementations of the layer, timed beside moekern where they are installed."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moekern.bench.runner import Peers

# Each peer's module, which has load(name) -> Peer. GPU peers are named as a baseline's columns.
_FOUR_BIT = {"humming": "humming", "humming-a8": "humming", "marlin": "marlin"}
MODULES = {
    "cuda": {
        "torch": "grouped_mm",
        "triton": "vllm_triton",
        "deepgemm": "deepgemm",
        "sonic": "sonic",
        **_FOUR_BIT,
    },
    "cpu": dict.fromkeys(("hf-eager", "hf-grouped_mm", "hf-batched_mm"), "transformers_cpu"),
}
# Those of `./dev bench cpu`, which take turns with copies of the weights.
ROTATING_MODULES = {"ggml": "ggml", "torch": "moekern.bench.torch_cpu"}
FOUR_BIT_PEERS = tuple(_FOUR_BIT)
# A peer takes their weights with its own kind of activations.
FOUR_BIT_FORMATS = ("mxfp4", "int4", "mxfp4-a8", "int4-a8")


def load_peers(device: str, choice: str | None, modules: dict[str, str] | None = None) -> "Peers":
    """`choice` is none, a list with commas, or None for all of `modules` or the device's."""
    from moekern.bench.runner import Peers  # needs torch, which the names do not

    modules, peers = modules or MODULES[device], Peers()
    if choice == "none":
        return peers
    names = choice.split(",") if choice else list(modules)
    if not set(names) <= set(modules):
        raise ValueError(f"--peers {choice} must be none or a list of {', '.join(modules)}")
    for name in names:
        try:
            module = modules[name] if "." in modules[name] else f"{__name__}.{modules[name]}"
            peers.loaded[name] = importlib.import_module(module).load(name)
            peers.notes.append(f"Peer {name}: {peers.loaded[name].description}.")
        except Exception as error:  # others' code may fail in any way
            peers.missing[name] = f"it could not be loaded: {error!r}"
            peers.notes.append(f"Peer {name} is skipped: {error!r}.")
    if peers.loaded and device == "cuda":
        peers.notes.append(
            "Peers use moekern's route stage. For what else they leave to their caller, they use "
            "its align stage, and the benchmark's kernels to gather, quantise, activate and sum."
        )
    return peers
