"""python -m grouped_gemm.tune, and the file that it writes."""

import json
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from grouped_gemm import blaslt
from grouped_gemm.backends import tuning
from grouped_gemm.bench import timing
from grouped_gemm.bench.workloads import UsageError
from grouped_gemm.blaslt._call import checked
from grouped_gemm.blaslt._matmul import library_matmul, op
from grouped_gemm.tune import problem
from grouped_gemm.tune.__main__ import main
from grouped_gemm.tune.shapes import Shape, read_csv
from support import BF16, FP16, assert_same, python

CLEAN = "m,k,n,dtype,epilogue,trans_b\n1024,64,32,fp16,GELU_BIAS,true\n8,16,24,,,\n"


@pytest.fixture
def file():
    """conftest.py has put it in the test's own folder."""
    return tuning.path()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.upper().replace(",", " , ").encode(),
        ("\n" + CLEAN.replace("\n", ",,\n") + ",,,\n\n").encode(),
        CLEAN.replace("1024", '"1024.0"').replace("24,,,", "24").encode(),
    ],
)
def test_a_csv_file_as_people_save_it(tmp_path, content):
    (tmp_path / "shapes.csv").write_bytes(content)
    assert read_csv(tmp_path / "shapes.csv", {"batch": "2"}) == [
        Shape(1024, 64, 32, 2, FP16, epilogue="GELU_BIAS", trans_b=True),
        Shape(8, 16, 24, 2),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not a CSV file in UTF-8"),
        (CLEAN.replace(",", ";").encode(), "separated by commas"),
        (b"m,k,n\n", "has no shapes"),
        (b"m,k\n1,2", "line 2: n is ''"),
        (b"m,k,n,n\n1,2,3,4", "the column 'n'"),
        (b"m,k,n\n1,024,2,3", "line 2 has a value in a column without a name"),
        (b"m,k,n\n1.000,2,3", "m is '1.000'"),
        (b"m,k,n\n\n0,2,3", "line 3: m is '0'"),
        (b"m,k,n,dtype\n1,2,3,half", "dtype is 'half'; expected one of bfloat16"),
    ],
)
def test_a_bad_csv_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "shapes.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_csv(tmp_path / "shapes.csv", {})


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(arguments))
    return capsys.readouterr().err


def test_bad_flags_are_refused(capsys):
    assert "nothing to tune" in refusal(capsys)
    assert "k is '-4'" in refusal(capsys, "--shape", "1", "-4", "1")
    assert "m=1 k=1 n=1 out_dtype=float16: out_dtype is" in refusal(
        capsys, "--shape", "1", "1", "1", "--out-dtype", "fp16"
    )


def test_winners_are_kept_apart_by_gpu_and_library(file):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: tuning.store(file, "A", "1", f"p{n}", "first"), range(20)))
    tuning.store(file, "A", "2", "p0", "second")
    assert len(tuning.winners_for(file, "A", "1")) == 20
    assert tuning.winners_for(file, "A", "2") == {"p0": "second"}
    assert tuning.winners_for(file, "B", "1") == tuning.winners_for(file, "A", "3") == {}


def test_a_file_of_version_1_opens(file):
    key = "batch=1 m=8 k=16 n=24 a=bfloat16 b=bfloat16.T out=bfloat16 bias=bfloat16 epilogue=BIAS"
    file.write_text(json.dumps({"version": 1, "winners": {"GPU": {"library": {key: "name"}}}}))
    shape = Shape(8, 16, 24, epilogue="BIAS", trans_b=True)
    matmul = library_matmul(checked(**problem.arguments(shape, torch.device("cpu"))))
    assert tuning.winners_for(file, "GPU", "library")[tuning.describe(matmul)] == "name"


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    tuning.store(file, "A", "1", "p", "old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Bad file"):
        tuning.store(file, "A", "1", "p", "new")
    assert tuning.read(file) == {"A": {"1": {"p": "old"}}}


@pytest.mark.parametrize(
    "content",
    ["", '{"version": 1, "winn', "[]", '{"version": 2}', '{"version": 1, "winners": {"A": 3}}'],
)
def test_a_damaged_file_is_named_and_kept(file, content, capsys):
    file.write_text(content)
    assert str(file) in refusal(capsys, "--shape", "8", "8", "8")
    with pytest.raises(ValueError, match="cannot be used"):
        tuning.store(file, "A", "1", "p", "name")
    assert file.read_text() == content


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        *({"epilogue": name, "batch": 2} for name in blaslt.EPILOGUES),
        *({"dtype": torch.int8, "out_dtype": out} for out in (None, torch.int8, torch.int32)),
    ],
)
def test_the_check_passes_right_outputs_and_fails_each_wrong_one(options):
    call = checked(**problem.arguments(Shape(64, 64, 128, **options), torch.device("cuda")))
    outputs, expected = op(*call), problem.expected(call)
    assert problem.is_right(outputs, expected)
    for index, output in enumerate(outputs):
        wrong = output * math.nan if output.is_floating_point() else torch.zeros_like(output)
        assert not problem.is_right([*outputs[:index], wrong, *outputs[index + 1 :]], expected)


@pytest.mark.gpu
def test_later_calls_run_the_stored_winner(file, capsys, monkeypatch):
    monkeypatch.setattr(timing, "FULL", timing.BRIEF)
    main(["--shape", "64", "8192", "64", "--dtype", "fp32", "--trans-b"])
    assert "passed the check" in capsys.readouterr().out
    gpu, library = tuning.machine(torch.device("cuda", 0))
    ((key, winner),) = tuning.read(file)[gpu][library].items()

    a, b = torch.randn(64, 8192, device="cuda"), torch.randn(64, 8192, device="cuda").T
    names = blaslt.algorithms(a, b)
    results = [blaslt.matmul(a, b, algorithm=index) for index in range(len(names))]
    assert_same(blaslt.matmul(a, b), results[names.index(winner)])
    # Another order of summation shows which algorithm ran.
    other = next(i for i, x in enumerate(results) if not torch.equal(x, results[0]))
    for where, name, expected in [
        (library, names[other], other),
        ("older", names[other], 0),
        (library, "gone", 0),
    ]:
        file.unlink()
        tuning.store(file, gpu, where, key, name)
        assert_same(blaslt.matmul(a, b), results[expected])

    file.write_text("{")
    tuning.winners_for.cache_clear()
    with pytest.raises(ValueError, match=str(file)):
        blaslt.matmul(a.to(BF16), b.to(BF16))


def test_only_the_default_file_may_be_out_of_reach(monkeypatch):
    monkeypatch.setenv("GROUPED_GEMM_TUNING_FILE", "/dev/null/chosen.json")
    with pytest.raises(ValueError, match="cannot be used"):
        tuning.winners_for(tuning.path(), "A", "1")
    env = os.environ | {"HOME": "/dev/null", "XDG_CACHE_HOME": "", "GROUPED_GEMM_TUNING_FILE": ""}
    code = "from grouped_gemm.backends import tuning as t; print(t.winners_for(t.path(), 'A', '1'))"
    assert python("-c", code, env=env).stdout == "{}\n"


def test_a_store_keeps_the_files_mode(file):
    tuning.store(file, "A", "1", "p", "old")
    file.chmod(0o640)
    tuning.store(file, "A", "1", "p", "new")
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o777, 0o644), (0o1777, 0o666)])
def test_a_second_user_of_a_shared_folder_may_store(folder_mode, file_mode):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, folder_mode)
        tuning.store(file := Path(folder, "tuning.json"), "A", "1", "p", "first")
        file.chmod(file_mode)
        os.chmod(f"{file}.lock", 0o644)
        os.seteuid(65534)
        try:
            tuning.store(file, "A", "1", "q", "second")
        finally:
            os.seteuid(0)
        assert tuning.read(file) == {"A": {"1": {"p": "first", "q": "second"}}}


def test_a_csv_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,k,n\n" + "8,8,8\n" * 200_000)
    with pytest.raises(ValueError, match="larger than the limit of 1 MiB"):
        read_csv(tmp_path / "shapes.csv", {})
