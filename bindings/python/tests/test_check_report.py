"""`moekern check --report`."""

import os
import platform
import pwd
import re
import sys
from pathlib import Path

import moekern
import pytest
from moekern._check import machine, report
from moekern._check.privacy import redacted

QUICK = "check --device cpu --format f32 --report"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEKERN_LIBRARY", os.path.abspath(moekern.library_info().path))
    monkeypatch.setattr(sys, "path", list(map(os.path.abspath, sys.path)))
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    return work


@pytest.fixture
def children_start_with(tmp_path, monkeypatch):
    def write(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_a_report_has_the_machine_the_outcomes_and_the_plans(command, children_start_with):
    children_start_with("import sys; sys.modules['torch'] = None")
    status, out, _ = command(QUICK)
    text, info = Path(report.DEFAULT_NAME).read_text(), moekern.Context().info
    assert status == 0 and report.DEFAULT_NAME in out and os.listdir() == [report.DEFAULT_NAME]
    assert text.startswith("Report of moekern check, which passed.")
    assert platform.python_version() in text and f"{info.kernels} kernels" in text
    assert re.search(r"\nf32 +cpu +portable .* ok\n    plan at 1, 3.*: route, ", text)
    assert not re.search(r"(?<!\w)/\w", text)


@pytest.mark.cuda
def test_a_report_has_the_gpu(command):
    status, _, _ = command("check --device cuda --format fp8 --report gpu.txt")
    text = Path("gpu.txt").read_text()
    assert status == 0 and moekern.Context("cuda").info.name in text and "\ndriver " in text
    assert re.search(r"fp8 +cuda:0 +portable_sm_.* ok\n    plan at 1", text)


def test_a_library_that_cannot_be_opened_is_reported_without_its_path(command, monkeypatch):
    monkeypatch.setenv("MOEKERN_LIBRARY", "/home/ada lovelace/lib/libmoekern.so")
    status, _, _ = command(f"{QUICK} out.txt")
    text = Path("out.txt").read_text()
    assert status == 2 and "which could not run" in text and "lovelace" not in text
    assert "cannot load the moekern library (<path>: cannot open" in text
    assert re.search("variables set .*MOEKERN_LIBRARY", text)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("np.ones(1)", ["which failed", "FAILED: the error is not within its bound; a row's"]),
        ("os.abort()", ["ended by signal 6", "File moekern/_check/command.py, line"]),
    ],
)
def test_failures_and_crashes_are_reported(command, children_start_with, error, expected):
    children_start_with(
        "import os, resource, numpy as np\nfrom moekern._check import oracle\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"oracle.error = lambda *_, **__: {error}.max()"
    )
    status, _, _ = command(f"{QUICK} out.txt")
    text = Path("out.txt").read_text()
    assert status == 1 and all(each in text for each in expected) and '"/' not in text


@pytest.mark.parametrize(
    ("name", "message"),
    [("old", "exists"), ("link", "exists"), (".", "exists"), ("absent/new", "cannot be written")],
)
def test_a_bad_place_is_refused_before_any_work(command, name, message):
    Path("old").write_text("mine")
    Path("link").symlink_to("nowhere")
    status, out, err = command(f"{QUICK} {name}")
    assert (status, out) == (2, "") and message in err
    assert sorted(os.listdir()) == ["link", "old"] and Path("old").read_text() == "mine"


def test_a_file_that_appears_meanwhile_is_kept(command, monkeypatch):
    monkeypatch.setattr(report, "_run", lambda *_, **__: (Path("new").write_text("mine") * "", 0))
    status, _, err = command(f"{QUICK} new")
    assert status == 2 and "exists" in err
    assert os.listdir() == ["new"] and Path("new").read_text() == "mine"


def test_private_words_are_taken_out(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "babbage.example.org")
    monkeypatch.setenv("HOME", "/home/a b")
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setenv("SOME_TOKEN", "tk_0123456789")
    monkeypatch.setenv("DRIVER", "580.65.06")
    account = pwd.getpwuid(os.getuid()).pw_name
    private = "babbage.example.org 6.1-babbage ada tk_0123456789 '/home/a b/c' (/mnt/x) ~/y"
    assert redacted(f"{private} {account}") == (
        "<name> 6.1-<name> <name> <value> '<path>' (<path>) <path> <name>"
    )
    public = "580.65.06, adapter, 3 GB/s, N/A, gemm(plain: gate_up)"
    assert redacted(public) == public


def test_the_gpu_is_described_without_the_library(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "$1"; echo mismatch >&2')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    asked, said = (text for title, text in machine.facts() if title == "nvidia-smi")
    assert "driver_version" in asked and not re.search("uuid|serial", asked) and said == "mismatch"
