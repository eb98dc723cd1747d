"""python -m grouped_gemm.bench."""

import json
import math
import os

import pytest
import torch

from grouped_gemm.bench import gemm_suite, options, quack_peer, timing
from grouped_gemm.bench.__main__ import main
from grouped_gemm.bench.dense_suites import LINEAR_ACTIVATIONS, LINEAR_ROWS
from grouped_gemm.bench.workloads import WORKLOADS, UsageError
from support import reference_gmm

TINY = ["--hidden", "32", "--intermediate", "16", "--experts", "4", "--top-k", "2"]
DENSE_KEYS = {"hidden_size": 64, "intermediate_size": 999, "top_k": 50}
QWEN = DENSE_KEYS | {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}


def chosen(*arguments):
    return options.workloads(options.parser().parse_args(list(map(str, arguments))))


def shape(workload):
    return workload.hidden, workload.intermediate, workload.experts, workload.top_k


def test_a_run_gives_a_table_json_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = tmp_path / "[red]$x^$.json"
    config.write_text(json.dumps(QWEN))
    main(["--config", str(config), "--json", "--plot", str(tmp_path / "plot.png")])
    out, err = capsys.readouterr()
    assert "No GPU found" in err
    assert "[red]$x^$" in err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads(out)
    assert (report["version"], report["scaled_down"], len(report["cases"])) == (1, True, 6)
    ratios = [c["seconds"]["baseline"] / c["seconds"]["grouped_gemm"] for c in report["cases"]]
    assert report["mean"]["grouped_gemm"] == pytest.approx(math.prod(ratios) ** (1 / 6))
    assert f"{report['mean']['torch.mm loop']:.3f}" in err


@pytest.mark.gpu
def test_quack_is_a_contender_where_it_is_installed(capsys):
    if not quack_peer.runs_on(torch.device("cuda")):
        pytest.skip("needs quack and sm_90")
    main([*TINY, "--tokens", "512", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"]["quack"] > 0


def test_quick_races_only_ours_and_dense(capsys):
    main([*TINY, "--tokens", "3", "--quick", "--json"])
    assert set(json.loads(capsys.readouterr().out)["cases"][0]["seconds"]) == {
        "grouped_gemm",
        "baseline",
    }


@pytest.mark.parametrize(
    ("suite", "cases"),
    [
        ("layer", ["layer"]),
        ("model", ["model"]),
        ("generate", ["batch 1", "batch 16"]),
        ("host", ["gmm", "moe", "int4 moe", "moe, both passes"]),
        ("lora", ["step"]),
        ("dense", ["step", "step from a graph"]),
        ("quantized-forward", ["forward"]),
        ("fp8-gemm", ["up", "down"]),
        ("fp8-forward", ["forward"]),
        ("fp8-step", ["step"]),
        ("trainer", ["fp32 buffers", "recompute", "split backward", "16 SMs reserved", "router"]),
        ("quantized-linear", ["1 rows", "16 rows", "128 rows"]),
        ("linear", [f"{n} rows, {name}" for n in LINEAR_ROWS for name in LINEAR_ACTIVATIONS]),
        ("serve", ["T=1", "T=8", "T=64"]),
        ("serve --format mxfp4 --precision fp8", ["T=1", "T=8", "T=64"]),
        ("serve-lora --format int4", ["T=1", "T=16"]),
        ("routing", ["gather", "combine"]),
    ],
)
def test_the_other_suites(suite, cases, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main([*TINY, "--tokens", "50", "--suite", *suite.split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [case["case"] for case in report["cases"]] == cases
    assert report["mean"][next(name for name in report["mean"] if "grouped_gemm" in name)] > 0


def test_torchs_fp8_product_gets_operands_that_it_takes(capsys, monkeypatch):
    """The CPU has only that op's checks, so the arithmetic is done here."""
    checks = torch._scaled_grouped_mm

    def product(x, w, x_scales, w_scales, ends, **options):
        checks(*(each.to("meta") for each in (x, w, x_scales, w_scales, ends)), **options)
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        assert not any(size % 16 for size in sizes)
        return reference_gmm(x.float() * x_scales[:, None], w.float() * w_scales[:, None], sizes)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", product)
    main(
        [
            "--hidden",
            "256",
            "--intermediate",
            "128",
            *TINY[4:],
            "--tokens",
            "50",
            "--suite",
            "fp8-gemm",
            "--json",
        ]
    )
    assert json.loads(capsys.readouterr().out)["mean"]["torch"] > 0


def test_a_wrong_result_is_never_timed(monkeypatch):
    right = gemm_suite.Case.ours
    settings = gemm_suite.Settings(torch.device("cpu"), torch.float32, timing.CPU, peers=True)
    workload = chosen(*TINY, "--tokens", 50)[0]
    monkeypatch.setattr(gemm_suite.Case, "grouped_mm", lambda case: right(case) * math.nan)
    assert "wrong result" in next(gemm_suite.run(workload, settings)).absent["torch._grouped_mm"]
    monkeypatch.setattr(gemm_suite.Case, "ours", lambda case, backend: right(case).roll(1, 0))
    with pytest.raises(RuntimeError, match="grouped_gemm gave a wrong result"):
        next(gemm_suite.run(workload, settings))


def test_routing_is_seeded_and_skew_widens_it():
    even, skewed = (chosen("--workload", "olmoe-1b-7b", "--skew", s)[0] for s in (0, 1.5))
    assert even.sizes() == even.sizes()
    assert sum(even.sizes()) == sum(skewed.sizes()) == 8192 * 8
    assert max(even.sizes()) < 1200 < 4000 < max(skewed.sizes())
    assert chosen() == list(WORKLOADS.values())


@pytest.mark.parametrize(
    "config",
    [
        QWEN,
        {"hidden_size": 1, "text_config": QWEN, "vision_config": {"hidden_size": 2}},
        QWEN | {"hidden_size": 256, "moe_latent_size": 64},
        QWEN | {"moe_latent_size": None},
        {"thinker_config": {"text_config": QWEN}},
        QWEN | {"moe_intermediate_size": None, "intermediate_size": 32},
        DENSE_KEYS | {"intermediate_size": 32, "num_local_experts": 8, "experts_per_token": 2},
        DENSE_KEYS | {"moe_intermediate_size": [32, 32], "n_routed_experts": 8, "moe_topk": [2, 2]},
        {
            "d_model": 64,
            "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2},
        },
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reads_each_familys_config(tmp_path, config, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    assert shape(chosen("--config", tmp_path)[0]) == (64, 32, 8, 2)
    assert shape(chosen("--config", tmp_path, "--experts", 4)[0]) == (64, 32, 4, 2)


@pytest.mark.parametrize(
    "text",
    [
        "[512, 0, 7]",
        "512,0,7",
        "512, 0, 7,\n",
        "512,\n0,\n7,\n",
        "\nRouting trace\n\ntokens\n512\n0\n7\n\n",
        "512; 0; 7\n",
        '"512","0","7"\r\n,,\r\n',
        ",tokens,\n,512,\n,0,\n,7,\n",
        "512 0 7",
        "512\t0  7",
        '\ufeff"tokens"\r\n"512"\r\n0\r\n7\r\n',
        "# layer 3\n5.120000e+02\n0.0\n7",
    ],
)
def test_reads_recorded_sizes(tmp_path, text):
    (tmp_path / "sizes").write_bytes(text.encode())
    (workload,) = chosen("--sizes", tmp_path / "sizes", "--hidden", 8, "--intermediate", 8)
    assert (workload.sizes(), workload.experts, workload.rows) == ([512, 0, 7], 3, 519)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("0\n512\n0\n7\n", [512, 0, 7]),
        ("0\n512\n7\n", [0, 512, 7]),
        ("0,512,0,7", [0, 512, 0, 7]),
        ("[0, 512, 0, 7]", [0, 512, 0, 7]),
    ],
)
def test_the_number_of_experts_tells_pandas_title_from_a_size(tmp_path, text, sizes):
    (tmp_path / "sizes").write_text(text)
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"num_experts": 3}))
    assert chosen("--sizes", tmp_path / "sizes", "--config", tmp_path)[0].sizes() == sizes
    if len(sizes) == 3:
        flags = "--hidden", 8, "--intermediate", 8, "--experts", 3
        assert chosen("--sizes", tmp_path / "sizes", *flags)[0].sizes() == sizes


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--config", json.dumps(DENSE_KEYS), "lacks num_local_experts .* and num_experts_per_tok"),
        ("--config", json.dumps(QWEN | {"num_experts": [8, 4]}), r"num_experts is \[8, 4\]"),
        ("--config", json.dumps(QWEN | {"num_experts": True}), "num_experts is True"),
        ("--config", "{", "is not valid JSON"),
        ("--config", "[]", "holds a list"),
        ("--sizes", "", "has no rows"),
        ("--sizes", "3\n-1", "line 2 has '-1'"),
        ("--sizes", "3\n1.000", "line 2 has '1.000'"),
        ("--sizes", "tokens\nNaN\n3", "line 2 has 'NaN'"),
        ("--sizes", "3\n#N/A\n4", "line 2 has '#N/A'"),
        ("--sizes", "\ntokens\n\n3", "line 3 has ''"),
        ("--sizes", '"1,512",0,"2,300",77', "line 1 has '1,512'"),
        ("--sizes", "1,512;0;77", "line 1 has '512;0;77'"),
        ("--sizes", "1 512\t0\t77", "line 1 has '1 512'"),
        ("--sizes", "1,024,7", "line 1 has '024'"),
        ("--sizes", ",3,4", "line 1 has ''"),
        ("--sizes", "\t3\t4", "line 1 has ''"),
        pytest.param("--sizes", "words\n" * 50_000, "has no rows", id="prose"),
        pytest.param("--sizes", "1\n" * 10**6, "has 1000000 lines", id="long"),
        pytest.param("--sizes", "1 " * 10**6, "has 1000000 cells", id="wide"),
        pytest.param("--sizes", "[" * 100_000, "is not valid JSON", id="deep list"),
        pytest.param("--config", '{"a":' * 100_000, "is not valid JSON", id="deep config"),
        ("--sizes", "3,,4", "line 1 has ''"),
        ("--sizes", "expert,rows\n0,5\n1,7", "line 2 has 2 values"),
        ("--sizes", "999\n1,024", "line 2 has 2 values"),
        ("--sizes", "[[1, 2]]", r"item 1 has '\[1, 2\]'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, flag, text, message):
    (tmp_path / "given").write_text(text)
    with pytest.raises(UsageError, match=f"given.*{message}"):
        chosen(flag, tmp_path / "given")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hidden", "8"], "lacks --intermediate and --experts and --top-k"),
        ([*TINY, "--top-k", "5"], "top k is 5; expected at most 4"),
        ([*TINY, "--skew", "nan"], "--skew is nan"),
        ([*TINY, "--tokens", str(10**12)], "the number of rows"),
        (["--config", "absent.json"], "absent.json"),
        (["--json", "absent/out.json"], "cannot write absent/out.json"),
    ],
)
def test_bad_arguments_exit_with_a_message(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--sizes", "--config"])
def test_a_huge_file_is_refused_unread(tmp_path, flag, capsys):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**32)
    with pytest.raises(SystemExit, match="2"):
        main([flag, str(tmp_path / "huge")])
    assert "huge is larger than the limit of 16 MiB" in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "name"), [("--json", "old.json"), ("--plot", "old.png")])
def test_a_failed_write_leaves_the_old_file(tmp_path, flag, name, monkeypatch):
    (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(SystemExit, match="2"):
        main([*TINY, "--tokens", "3", "--quick", flag, str(tmp_path / name)])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
