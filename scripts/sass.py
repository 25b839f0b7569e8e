"""Compares the machine code of each GPU kernel in two builds of the library, names aside."""

from __future__ import annotations

import re
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.shell import output

# An architecture and a kernel's instruction words, to the names of the kernels that have them.
Kernels = dict[tuple[str, tuple[str, ...]], list[str]]


def read_kernels(listing: str) -> Kernels:
    """Reads what `cuobjdump -sass` prints. The words hold no name, only offsets."""
    kernels: Kernels = defaultdict(list)
    for module in listing.split("code for ")[1:]:
        architecture = module.split(maxsplit=1)[0]
        for kernel in module.split("Function : ")[1:]:
            words = tuple(re.findall(r"/\* 0x([0-9a-f]{16}) \*/", kernel))
            kernels[architecture, words].append(kernel.split(maxsplit=1)[0])
    return dict(kernels)


def unmatched(kernels: Kernels, others: Kernels) -> list[str]:
    """A line for each kernel that has no equal among the others. An instruction is two words."""
    return sorted(
        f"{architecture} {name} {len(words) // 2} instructions"
        for (architecture, words), names in kernels.items()
        for name in names[len(others.get((architecture, words), [])) :]
    )


def compare(old: Path, new: Path) -> bool:
    """Prints the kernels that differ. True if there are kernels, and none differs."""
    with ThreadPoolExecutor() as pool:
        listings = pool.map(lambda library: output("cuobjdump", "-sass", library), (old, new))
        before, after = map(read_kernels, listings)
    gone, came = unmatched(before, after), unmatched(after, before)
    lines = [f"- {line}\n" for line in gone] + [f"+ {line}\n" for line in came]
    subprocess.run(["c++filt", "--no-params"], input="".join(lines), text=True, check=True)
    total = sum(map(len, after.values()))
    print(f"{total - len(came)} of the new library's {total} kernels are unchanged")
    return total > 0 and not lines
