"""`moekern info`."""

import argparse
from collections.abc import Iterator

from ._context import Context
from ._errors import Error
from ._formats import ALL_FORMATS
from ._library import LibraryInfo, library_info, version

DESCRIPTION = "Prints the version, the back ends that are built, the devices and the formats."


def run(_: argparse.Namespace) -> bool:
    library = library_info()
    for title, text in _lines(library):
        print(f"{title:<12} {text}")
    print(f"\n{'format':<14} {'back ends':<10} weights and activations")
    for name, form in ALL_FORMATS.items():
        backends = " ".join(each for each in form.backends if each in library.backends)
        print(f"{name:<14} {backends:<10} {form}")
    return True


def _lines(library: LibraryInfo) -> Iterator[tuple[str, str]]:
    yield "version", _dotted(version())
    yield "library", library.path
    yield "back ends", " ".join(library.backends)
    if library.cuda_version:
        code = " ".join(library.gpu_architectures)
        yield "GPU code", f"{code}, built with CUDA {_dotted(library.cuda_version)}"
        driver = library.driver_version
        yield "driver", f"for CUDA {_dotted(driver)}" if driver else "none"
    yield "cpu", _device("cpu")
    for ordinal in range(library.gpus):
        yield f"cuda:{ordinal}", _device(f"cuda:{ordinal}")
    if library.cuda_version and not library.gpus:
        yield "cuda", _device("cuda")  # says why there is none


def _device(name: str) -> str:
    try:
        info = Context(name).info
    except Error as error:
        return f"cannot be used: {error}"
    workers = "threads" if info.backend == "cpu" else "SMs"
    return f"{info.name}, {info.workers} {workers}, {info.kernels} kernels"


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
