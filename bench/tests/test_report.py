"""Reports on saved results, and the command line's refusals."""

import subprocess
import sys

import pytest
from moekern.bench.grid import SHAPES, select_cells
from moekern.bench.recorded import read_baseline
from moekern.bench.report import summary_rows
from moekern.bench.results import Ceilings, CellResult, Results, best_of

from bench.__main__ import main

BASELINE = """shape,load,tokens,best,best_peer,triton,torch,route
a,uniform,1,20,torch,40,20,6
b,uniform,1,80,triton,80,,6
a,uniform,64,50,triton,50,,6
a,uniform,4096,9000,triton,9000,,6
a,skewed,64,330,triton,330,,6
"""


def cell(shape, load, tokens, us, **more):
    return CellResult(shape, load, tokens, 8, 1e7, 10**9, floor_us=5, us=us, **more)


@pytest.fixture
def baseline(tmp_path):
    path = tmp_path / "baseline.csv"
    path.write_text(BASELINE)
    return path


@pytest.fixture
def results():
    cells = [
        cell("a", "uniform", 1, 10, stages_us={"route": 2}, peers_us={"torch": 30, "triton": 50}),
        cell("b", "uniform", 1, 10),
        cell("a", "uniform", 64, 100),
        cell("a", "uniform", 4096, 1, failures=["wrong"]),
        cell("a", "skewed", 64, 110),
    ]
    return Results("card", [], Ceilings(3, {"bf16": 800}), cells)


def test_means_are_by_band_and_load_and_leave_out_failed_cells(results, baseline):
    rows = {(row[0], row[1]): row[2:] for row in summary_rows(results, read_baseline(baseline))}
    best = rows["speed-up over recorded best", "uniform"]
    assert best == ["4.00", "0.50", "-", "2.00", "3", "0.50 (a at 64)"]
    assert rows["speed-up over recorded best", "skewed"][3] == "3.00"
    assert rows["speed-up over recorded route", "uniform"][3] == "3.00"
    assert rows["speed-up over fastest peer here", "uniform"][3] == "3.00"
    assert rows["triton here / recorded", "uniform"][3] == "1.25"
    assert rows["time / floor", "uniform"][-1] == "20.00 (a at 64)"
    assert rows["time / uniform load's", "skewed"][3] == "1.10"


def test_best_of_several_runs_takes_the_fastest_but_hides_no_failure(results):
    again = [
        cell("a", "uniform", 1, 9),
        cell("b", "uniform", 1, 11),
        cell("a", "uniform", 4096, 0.5),
    ]
    merged = best_of([results, Results("card", [], None, again)])
    assert [c.passed_us for c in merged.cells] == [9, 10, 100, None, 110]


def test_saved_results_give_a_table_without_torch(results, baseline, tmp_path):
    saved, table = tmp_path / "run.json", tmp_path / "table.md"
    results.save(saved)
    code = "import sys; sys.modules['torch'] = None; import bench.__main__ as m; exit(m.main())"
    options = ["--report", saved, "--baseline", baseline, "--markdown", table]
    done = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    rows = [line for line in table.read_text().splitlines() if line.startswith("| a | uniform |")]
    figures = ("10.0 | 100.0", "2.00 | 20.00", "2.00 | 0.50")  # µs, of the floor, over the peer
    assert rows == [f"| a | uniform | {each} | failed |" for each in figures]


def test_plot_has_a_panel_per_shape_and_the_floor(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.save(tmp_path / "run.json")
    main(["--report", str(tmp_path / "run.json"), "--plot", str(tmp_path / "plot.svg")])
    picture = (tmp_path / "plot.svg").read_text()
    assert picture.count('id="axes_') == 2
    assert "floor" in picture


def test_default_gpu_cells():
    loads = [c.load for c in select_cells("cuda", [], [], ["uniform", "skewed"])]
    assert (loads.count("uniform"), loads.count("skewed")) == (48, 12)


@pytest.mark.parametrize(("tokens", "active", "floor"), [(1, 2, 218.8), (4096, 8, 3644.2)])
def test_floor_is_the_larger_of_memory_and_arithmetic(tokens, active, floor):
    shape = SHAPES["mixtral"]
    result = CellResult(
        "", "", tokens, active, shape.least_bytes(tokens, active), shape.flops(tokens)
    )
    us = Ceilings(3.22, {"bf16": 792}).floor_us(result.least_bytes, {"bf16": result.flops})
    assert us == pytest.approx(floor, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 64,64,4,2,int3", "must be H,I,E,k,format"),
        ("--shape 64,64,4,5,bf16", "k at most E"),
        ("--tokens 1,0", "must be positive integers"),
        ("--routing skewed", "needs --loads"),
        ("--loads {file}:other", "must be one of layer0"),
        ("--loads {file}:layer0", "none negative"),
        ("--report {file}", "written by --json"),
        ("--baseline {file}.csv", "No such file"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path, capsys):
    file = tmp_path / "loads.json"
    file.write_text('{"layer0": [3, -1]}')
    with pytest.raises(SystemExit, match="2"):
        main(options.format(file=file).split())
    assert message in capsys.readouterr().err
