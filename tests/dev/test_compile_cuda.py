"""Which of ptxas's notes fail a build."""

import pytest

from kernels.cuda.compile import is_slow


def report(spilling):
    return "".join(
        f"ptxas info : 0 bytes gmem\nptxas info : Compiling entry function 'f' for '{target}'\n"
        f"    0 bytes stack frame, {20 * (target == spilling)} bytes spill stores\n"
        for target in ("sm_80", "sm_89", "sm_90a")
    )


@pytest.mark.parametrize(
    ("release", "failing"),
    [("13.0", ["sm_80", "sm_90a"]), ("12.8", ["sm_90a"]), ("12.6", []), ("13.2", [])],
)
def test_spills_fail_only_where_the_project_keeps_them_out(release, failing):
    banner = f"Cuda compilation tools, release {release}, V{release}.1"
    targets = None, "sm_80", "sm_89", "sm_90a"
    assert [target for target in targets if is_slow(report(target), banner)] == failing
    assert is_slow(report(None) + "Potential Performance Loss: wgmma is serialized", banner)
