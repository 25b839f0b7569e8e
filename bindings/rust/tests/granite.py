"""Compares the example, whose path is the argument, with Python on granite's real checkpoint."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import hf_hub_download
from moekern.__main__ import main
from moekern.checkpoint import load_layer

MODEL, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 33

try:
    _, checkpoint = (hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors"))
except OSError as reason:
    print(reason)
    sys.exit(77)
folder = str(Path(checkpoint).parent)
with contextlib.redirect_stdout(io.StringIO()) as description:
    main(["inspect", folder, f"--layer={LAYER}", "--json"])

x = torch.randn(TOKENS, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
with TemporaryDirectory() as temporary:
    rows, output = Path(temporary, "input"), Path(temporary, "output")
    x.view(torch.int16).numpy().tofile(rows)
    command = [sys.argv[1], checkpoint, rows, output]
    subprocess.run(command, input=description.getvalue(), text=True, check=True)
    y = torch.frombuffer(bytearray(output.read_bytes()), dtype=torch.int16).view(x.shape)

expected = load_layer(folder, LAYER)(x)
assert expected.isfinite().all() and expected.count_nonzero() > x.numel() // 2
assert torch.equal(y, expected.view(torch.int16))
print("they have Python's bits")
