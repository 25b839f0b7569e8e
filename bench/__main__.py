"""`moekern bench`, with other implementations timed beside ours."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import moekern
from moekern.bench import command

from . import peers

if TYPE_CHECKING:
    from moekern.bench.runner import Peers


def _on_gpu(device: str | None) -> bool:
    import torch

    return device != "cpu" and torch.cuda.is_available()


def main(argv: Sequence[str] | None = None, gpu_shapes: Sequence[str] = ()) -> int:
    """`gpu_shapes` replaces the default shapes on a GPU."""
    parser = argparse.ArgumentParser(
        prog="bench",
        description=f"{command.DESCRIPTION} A figure such as 1.20x is a speed-up: the other's time "
        "over moekern's.",
        epilog="`./dev bench peers` installs the GPU's peers first, and adds four-bit shapes. "
        "`./dev bench cpu` times GGUF weights beside ggml. "
        "`./dev bench blocks` and `sweep` time whole blocks. `linear`, `recipes`, "
        "`formats`, `lossless`, `balance` and `exchange` measure other parts. In vLLM's "
        "environment, `python -m bench.vllm_layer` and `bench.vllm_engine` time its plugin.",
    )
    command.add_arguments(parser)
    parser.add_argument(
        "--peers",
        metavar="LIST",
        help=f"none, or of {', '.join(peers.MODULES['cuda'])} on a GPU, and of "
        f"{', '.join(peers.MODULES['cpu'])} on the CPU, or there with a real model of "
        f"{', '.join(peers.ROTATING_MODULES)}; default: all that are installed",
    )
    arguments = parser.parse_args(argv)
    is_chosen = arguments.shape or arguments.model or arguments.report
    if gpu_shapes and not is_chosen and _on_gpu(arguments.device):
        arguments.shape = list(gpu_shapes)

    def load_peers(device: str) -> "Peers":
        rotates = arguments.model and device == "cpu"
        return peers.load_peers(
            device, arguments.peers, peers.ROTATING_MODULES if rotates else None
        )

    try:
        passed = command.run(arguments, load_peers)
        return 0 if passed else 1
    except moekern.Error as error:
        parser.exit(2, f"bench: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
