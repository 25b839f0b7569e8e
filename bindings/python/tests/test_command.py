"""The `moekern` command. tests/wheel runs the whole of `check`, as installed."""

import dataclasses
import re
import sys

import moekern
import numpy as np
import pytest
from moekern import _abi, _blocks
from moekern._check import cases
from moekern._check import command as check
from moekern._formats import ALL_FORMATS
from moekern._packed import _ENCODINGS

TINY = "bench --device cpu --shape 64,32,4,2,bf16 --tokens 1"


def test_info_lists_each_device_and_every_encoding(command):
    status, out, _ = command("info")
    titles = [line.split()[0] for line in out.splitlines() if line]
    assert status == 0 and moekern.Context().info.name in out
    assert sum(title.startswith("cuda:") for title in titles) == moekern.library_info().gpus
    assert titles[-len(ALL_FORMATS) :] == list(ALL_FORMATS)
    assert {form.encoding for form in ALL_FORMATS.values()} == {"", *_ENCODINGS, *_blocks.ENCODINGS}


@pytest.mark.cuda
def test_check_passes_on_the_gpu(command):
    names = "mxfp4", "fp8", "int8", "mxfp8"
    status, out, _ = command(f"check --device cuda --format {' --format '.join(names)}")
    assert status == 0, out
    assert all(re.search(rf"\n{name} +cuda:0 +portable_sm_.* ok", out) for name in names), out


def test_check_leaves_out_gguf_without_its_package(command, monkeypatch):
    monkeypatch.setitem(check._TOKENS, "cpu", 3)
    line = "check --device cpu --format gguf-q4_k --format int8-a8"
    status, out, _ = command(line)
    assert status == 0 and re.search(r"\ngguf-q4_k +cpu +portable .* ok\nint8-a8 .* ok", out), out
    monkeypatch.setitem(sys.modules, "gguf", None)
    status, out, _ = command(line)
    assert status == 0 and "GGUF's types are not checked" in out and "gguf-q4_k" not in out


def scaled(y):
    return (y.astype("f") * 1.005).astype(y.dtype)


def one_row_scaled(y):
    return np.concatenate([y[:-1], scaled(scaled(y[-1:]))])


def one_bit_in_a_batch_of_8(y):
    y.view(np.uint16)[0, 0] ^= len(y) == 8
    return y


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (scaled, "the error is not within its bound"),
        (one_row_scaled, "a row's error is not within its bound"),
        (one_bit_in_a_batch_of_8, "bits change in a batch of 8\n"),
        (lambda y: y * y.dtype.type(1 + (y.dtype == "f")), "a row's error with f32 tokens"),
        (lambda y: y * y.dtype.type("nan"), "the error is not within its bound"),
    ],
)
def test_check_fails_on_wrong_results(command, monkeypatch, spoil, fault):
    class Spoiled(moekern.Layer):
        def __call__(self, x, **options):
            y = super().__call__(x, **options)
            y[...] = spoil(y.numpy())
            return y

    monkeypatch.setattr(cases, "Layer", Spoiled)
    monkeypatch.setitem(check._TOKENS, "cpu", 16)
    status, out, _ = command("check --device cpu --format bf16")
    assert status == 1 and f"FAILED: {fault}" in out and "\n0 passed, " in out


def test_check_goes_on_after_a_refusal_and_counts_a_gpu_that_cannot_be_used(command, monkeypatch):
    def context(device, **options):
        if device != "cpu":
            raise moekern.Error("it is too old")
        return moekern.Context(portable=True)

    found = dataclasses.replace(moekern.library_info(), gpus=1)
    monkeypatch.setattr(check, "library_info", lambda: found)
    monkeypatch.setattr(check, "Context", context)
    monkeypatch.setitem(check._TOKENS, "cpu", 3)
    monkeypatch.setitem(_ENCODINGS, "mxfp4", _abi.ENCODING_AWQ)
    status, out, _ = command("check --format mxfp4 --format f16")
    assert status == 1 and "cuda:0: FAILED: it is too old" in out
    assert re.search(r"mxfp4 .* FAILED: .*\nf16 .* ok\n\n1 passed, 2 failed", out)


def test_bench_shows_progress_and_plots(command, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    status, out, err = command(f"{TINY},3 --plot {tmp_path}/times.png")
    assert status == 0 and "passed their checks: all 2." in out
    assert out.count("plan: route, sort, gemm(plain: gate_up), gemm(plain: down), combine") == 2
    assert "[2/2] 64,32,4,2,bf16 at 3 tokens" in err
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("check --format int3", "invalid choice: 'int3'"),
        ("check --device tpu", "device is 'tpu'; it must be"),
        ("bench --model gpt-9", "or one of dsv3-tp8"),
        ("bench --model a/b --model c/d", "a run times one"),
        ("bench --model a/b --stages", "--stages does not go with a real model"),
        ("bench --model a/b --model olmoe", "--shape does not go with a real model"),
        ("bench --model olmoe --layer 0", "--layer needs --model with a real model"),
        ("bench --model 60,32,4,2,int4", "multiples of 16"),
        ("bench --shape 60,32,4,2,int4", "multiples of 16"),
        ("bench --shape 64,32,5000,2,bf16", "E at most 4096"),
        ("bench --tokens 0", "positive integers"),
        ("bench --tokens 1,200000", "--tokens is 200000; it must be from 1 to 131072"),
        (f"{TINY} --threads -1", "threads is -1"),
        (f"{TINY} --shape 65536,65536,4096,1,f32", "tokens needs 211106.2 GB"),
        (f"{TINY} --json absent/run.json", "in a folder that exists"),
        (f"{TINY} --plot times.doc", "times.doc must end in one of"),
        (f"{TINY} --loads absent.json", "No such file"),
    ],
)
def test_bad_arguments_get_a_message_before_any_work(command, line, message):
    if TINY in line:
        pytest.importorskip("matplotlib" if "--plot" in line else "torch")
    status, out, err = command(line)
    assert (status, out) == (2, "") and message in err


def test_a_missing_gpu_is_refused_with_its_cause(command):
    library = moekern.library_info()
    cause = "options.device is 99" if library.gpus else "CUDA is unavailable"
    status, out, err = command("check --device cuda:99")
    assert (status, out) == (2, "")
    assert (cause if "cuda" in library.backends else "options.backend") in err
