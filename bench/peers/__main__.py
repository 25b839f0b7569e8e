"""`python -m bench`, with shapes for every peer by default: `python -m bench.peers`."""

import sys

from moekern.bench.grid import GPU_SHAPES

from ..__main__ import main
from . import FOUR_BIT_FORMATS

# The grid, then four-bit layers of the sizes of Qwen3-30B and gpt-oss-120b.
SHAPES = (
    *(shape.name for shape in GPU_SHAPES),
    *(
        f"{sizes},{name}"
        for sizes in ("2048,768,128,8", "2880,2880,128,4")
        for name in FOUR_BIT_FORMATS
    ),
)

if __name__ == "__main__":
    sys.exit(main(gpu_shapes=SHAPES))
