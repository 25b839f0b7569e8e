"""`python -m bench`, with shapes for every peer by default: `python -m bench.peers`."""

import sys

from moekern.bench.grid import GPU_SHAPES

from ..__main__ import main

# The grid, then four-bit layers of the sizes of Qwen3-30B and gpt-oss-120b.
SHAPES = (
    *(shape.name for shape in GPU_SHAPES),
    *(
        f"{sizes},{name}"
        for sizes in ("2048,768,128,8", "2880,2880,128,4")
        for name in ("mxfp4", "int4", "mxfp4-a8", "int4-a8")
    ),
)

if __name__ == "__main__":
    sys.exit(main(gpu_shapes=SHAPES))
