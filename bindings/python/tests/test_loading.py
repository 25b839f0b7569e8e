"""What a new process imports, and where it finds the library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import moekern
import pytest
from moekern._library import _library_path

PACKAGE = Path(moekern.__file__).parent


def run_python(code, path, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "MOEKERN_LIBRARY"}
    environment.update(variables, PYTHONPATH=str(path))
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=path, capture_output=True, text=True
    )


def test_numpy_alone_imports_nothing_heavy_and_exits_with_live_handles():
    code = """
import sys, numpy as np, moekern
layer = moekern.Layer(np.ones((2, 32, 16), "f"), np.ones((2, 16, 16), "f"), top_k=1)
print(layer(np.ones((1, 16), "f"), logits=np.ones((1, 2), "f"))[0, 0].round())
print({"torch", "transformers", "ml_dtypes"} & set(sys.modules))
"""
    result = run_python(code, PACKAGE.parent, MOEKERN_LIBRARY=_library_path())
    assert (result.stdout, result.stderr, result.returncode) == ("4096.0\nset()\n", "", 0)


@pytest.mark.parametrize("folder", ["bindings/python/moekern", "build"])
def test_library_is_found_beside_the_package_or_in_the_build(tmp_path, folder):
    shutil.copytree(PACKAGE, tmp_path / "bindings/python/moekern")
    (tmp_path / folder).mkdir(exist_ok=True)
    library = shutil.copy(_library_path(), tmp_path / folder / "libmoekern.so")
    code = "import moekern; moekern.version(); print(open('/proc/self/maps').read())"
    assert str(library) in run_python(code, tmp_path / "bindings/python").stdout


def test_a_wrong_path_is_reported_not_replaced(tmp_path):
    missing = str(tmp_path / "missing.so")
    code = "import moekern; moekern.version()"
    result = run_python(code, PACKAGE.parent, MOEKERN_LIBRARY=missing)
    assert f"Error: cannot load the moekern library ({missing}" in result.stderr
