"""Other implementations of the layer, timed beside moekern where they are installed."""

import importlib

from moekern.bench.runner import Peer

# Each peer's module, which has load(name) -> Peer. GPU peers are named as a baseline's columns.
_MODULES = {
    "cuda": {"torch": "grouped_mm", "triton": "vllm_triton", "deepgemm": "deepgemm"},
    "cpu": dict.fromkeys(("hf-eager", "hf-grouped_mm", "hf-batched_mm"), "transformers_cpu"),
}


def load_peers(device: str, choice: str | None) -> tuple[dict[str, Peer], list[str]]:
    """The chosen peers that can be loaded, and a line for people about each chosen one."""
    modules = _MODULES[device]
    if choice == "none":
        return {}, []
    names = choice.split(",") if choice else list(modules)
    if not set(names) <= set(modules):
        raise ValueError(f"--peers {choice} must be none or a list of {', '.join(modules)}")
    peers, notes = {}, []
    for name in names:
        try:
            peers[name] = importlib.import_module(f".{modules[name]}", __name__).load(name)
            notes.append(f"Peer {name}: {peers[name].description}.")
        except Exception as error:  # others' code may fail in any way
            notes.append(f"Peer {name} is skipped: {error!r}.")
    if peers and device == "cuda":
        notes.append(
            "Peers use moekern's route and align stages, and the benchmark's own Triton kernels "
            "to gather, quantise, activate and sum."
        )
    return peers, notes
