"""`steelkit bench`, on small shapes. Nothing here depends on a time."""

import json
import re

import numpy as np
import pytest
import threadpoolctl
import torch
from support.backends import has_gpu

import steelkit as sk
from steelkit import _cli
from steelkit._bench import arenas, cases, contenders
from steelkit._bench.cases.groups import BF16, F32, group
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.decoder import Architecture
from steelkit._bench.report import Report, Row, _duration
from steelkit._bench.trials import (
    folded,
    frameworks,
    mlx_lm,
    models,
    rows,
    settings,
    shapes,
    training,
    variants,
)
from steelkit._bench.trials.attention import decoding, prefill
from steelkit._bench.trials.experts import sorted_experts
from steelkit._bench.trials.folds import along_axis, recurrence, small_sum, tiny_call
from steelkit._bench.trials.products import (
    fused_product,
    half_weights,
    masked_product,
    product,
    tiny_product,
)
from steelkit._bench.trials.quantized import packed_product
from steelkit._ir.dtypes import DType

SIZES, SHAPE = (40, 24, 56), (30, 50)
FUSIONS = ("bias + GELU", "SwiGLU gate", "residual")
SMALL = [
    case._replace(is_quick=True)
    for family, name, trial, *each in [
        ("gemm", "Plain", product, (BF16, SIZES, "tn"), (F32, (3, *SIZES))),
        ("gemm", "Fused", fused_product, *((F32, SIZES, name) for name in FUSIONS)),
        ("masked", "Masked", masked_product, (F32, (300, 1, 200), "tn", 64, 0.5)),
        ("attention", "Prefill", prefill, *((BF16, (1, 2, 70, 64), x) for x in (True, False))),
        ("attention", "Decoding", decoding, (BF16, (2, 2, 300, 64), 3)),
        ("scan", "Scans", along_axis, (F32, SHAPE, "cummax", 0), (F32, SHAPE, "logcumsumexp", 1)),
        ("scan", "Recurrence", recurrence, (F32, (2, 30, 20))),
        ("reduce", "Sums", along_axis, (F32, SHAPE, "sum", 1), (DType.int8, SHAPE, "sum", 0)),
        ("reduce", "Others", along_axis, (F32, (1500,), "max", 0), (F32, SHAPE, "softmax", 1)),
        ("reduce", "Others", along_axis, (F32, SHAPE, "logsumexp", 1)),
        ("host", "Host", small_sum, (F32, SHAPE, 1)),
    ]
    for case in group(family, name, trial, *each)
]
ON_CPU = ["bench", "--quick", "--device", "cpu"]


@pytest.fixture(autouse=True)
def small_and_brief(monkeypatch):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(cases.CASES, device, SMALL)
    brief = {"_STINT_SECONDS": 0.002, "PEAK_SIDE": 64, "COPY_BYTES": 1 << 16}
    monkeypatch.setattr(arenas, "_IDLE_CHECKS", 0)
    for name, value in brief.items():
        monkeypatch.setattr(arenas.CpuArena, name, value)
    with threadpoolctl.threadpool_limits():  # which undoes an arena's
        yield


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
def test_every_kind_of_case_is_checked_and_timed(capsys, device):
    assert _cli.main(["bench", "--quick", "--device", device]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if " ok " in line]
    assert len(rows) == len(SMALL)
    assert all(re.search(r"\d [µm]s .* [\d.]+x .*\d [µm]s", row) for row in rows)


def test_whole_models_agree_with_float64(capsys, monkeypatch):
    tiny = Architecture("tiny", 2, 64, 128, 4, 2, 100, False)
    kinds = [(models.decoding, (tiny, None, 2)), (models.prompt, (tiny, 4, 3))]
    kinds.append((models.overhead, (3,)))
    every = [case for trial, each in kinds for case in group("model", "Models", trial, each)]
    monkeypatch.setitem(cases.CASES, "cpu", every)
    assert _cli.main(["bench", "--family", "model", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count(" ok ") == len(every)


def test_the_races_of_jax_and_mlx_agree_with_float64(capsys, monkeypatch):
    tiny = Architecture("tiny", 2, 256, 256, 4, 2, 200, True)
    kinds = [(mlx_lm.prompt, (tiny, 4, 3)), (mlx_lm.decoding, (tiny, 4, 3))]
    kinds += [(frameworks.cumsum, ("JAX under jit", SHAPE)), (frameworks.small_sum, ("MLX", 16))]
    every = [case for trial, each in kinds for case in group("host", "All", trial, each, quick=1)]
    monkeypatch.setitem(cases.CASES, "cpu", every)
    monkeypatch.setattr(mlx_lm, "_DECODED", 2)
    assert _cli.main(ON_CPU) == 0
    output = capsys.readouterr().out
    assert (output.count(" ok "), "could not run" in output) == (len(every), False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.sweep
def test_the_other_kinds_of_case_on_the_cpu(capsys, monkeypatch):
    kinds = [
        *(
            ("rows", rows.row_function, (F32, SHAPE, x, y))
            for x in rows.NAMES
            for y in (False, True)
        ),
        ("folded", folded.row_maxima, (F32, SIZES)),
        ("folded", folded.nearest_centres, (F32, SIZES)),
        ("folded", folded.vocabulary_loss, (F32, SIZES)),
        ("gemm", half_weights, (SIZES, "nt")),
        ("gemm", settings.between_torch_ops, (F32, SIZES)),
        ("attention", variants.against_pytorch, (F32, (1, 2, 200, 16), variants.alibi_window(50))),
        ("attention", variants.against_causal, (F32, (1, 2, 70, 64))),
        ("attention", variants.against_tenths, (F32, (1, 2, 200, 8), variants.window(9))),
        ("scan", along_axis, (F32, SHAPE, "cumprod", 0)),
        ("host", tiny_call, (F32, 16, "cumsum")),
        ("host", tiny_product, (F32, SIZES)),
        ("shapes", shapes.small_call, (F32, "training step")),
        ("shapes", shapes.small_call, (F32, "softmax", True)),
        ("shapes", shapes.growing_cache, (F32,)),
        ("host", settings.beside_busy_process, (product, F32, SIZES)),
        ("host", settings.new_process, ("sum", True)),
    ]
    chosen = [group(family, "Group", trial, case, quick=1)[0] for family, trial, case in kinds]
    monkeypatch.setitem(cases.CASES, "cpu", chosen)
    monkeypatch.setattr(settings, "_CROWDED_STINT_SECONDS", 0.002)
    threads = sk.get_num_threads()
    with torch.compiler.set_stance("force_eager"):  # or the peer compiles for half a minute
        assert _cli.main([*ON_CPU, "--json"]) == 0
    *raced, alone = json.loads(capsys.readouterr().out)["rows"]
    assert all(row["is_right"] and row["peers"] and not row["failed_peers"] for row in raced)
    assert (alone["label"], alone["is_right"], alone["peers"]) == ("load sum", None, [])
    assert sk.get_num_threads() == threads


@pytest.mark.parametrize(
    ("trial", "arguments"),
    [
        (training.attention, (F32, (2, 2, 70, 64), True)),
        (training.variant, (F32, (2, 2, 70, 64), variants.ALIBI)),
        (training.recurrence, (F32, (2, 30, 20))),
        (training.layer, (F32, SIZES)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_both_passes_give_the_same_gradients_on_every_side(trial, arguments):
    trial = trial(arenas.CpuArena(quick=True), *arguments)
    inputs = trial.make_inputs()
    peers = [peer for name, peer in trial.peers.items() if "PyTorch" in name]
    assert peers
    for side in (contenders.Contender(trial.ours, trial.convert), *peers):
        got = [gradient.double() for gradient in side.function(*side.convert(*inputs))]
        torch.testing.assert_close(got, trial.reference(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
@pytest.mark.parametrize(
    ("trial", "arguments"),
    [
        (packed_product, [(5, 24, 128)]),
        (packed_product, [(5, 128, 24), 5, False]),
        (sorted_experts, [(3, *SIZES), True]),
    ],
)
def test_the_peers_of_packed_and_picked_weights_compute_the_same(device, trial, arguments):
    arena, dtype = (CudaArena, BF16) if device == "cuda" else (arenas.CpuArena, F32)
    trial = trial(arena(quick=True), dtype, *arguments)
    inputs = trial.make_inputs()
    want = torch.asarray(trial.reference(*inputs))
    for side in (contenders.Contender(trial.ours), *trial.peers.values()):
        got = side.function(*side.convert(*inputs))
        got = torch.asarray(got if device == "cuda" else np.asarray(got)).reshape(want.shape)
        assert (got - want).norm() <= (0.02 if dtype.is_half else 1e-5) * want.norm()


@pytest.mark.parametrize(
    "variant", [variants.RELATIVE, variants.documents(40)], ids=lambda x: x.name
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_peers_of_a_variant_compute_the_same(variant):
    trial = variants.against_pytorch(arenas.CpuArena(quick=True), F32, (2, 2, 200, 16), variant)
    inputs = trial.make_inputs()
    assert len(trial.peers) == 2
    with torch.compiler.set_stance("force_eager"):
        for peer in trial.peers.values():
            got = peer.function(*peer.convert(*inputs))
            np.testing.assert_allclose(got, trial.reference(*inputs), atol=1e-5)


def test_drawn_cases_are_checked_and_their_spread_is_shown(capsys):
    assert _cli.main(["bench", "--device", "cpu", "--drawn", "8", "--seed", "3"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^ all +8( +[\d.]+x){6} +[\d.]+% +\d", out, re.M)
    assert out.count(" ok ") == 8


@pytest.mark.parametrize(
    "arguments", [["--drawn", "0"], ["--seed", "1"], ["--drawn", "5", "--family", "host"]]
)
def test_drawing_nothing_is_refused(capsys, arguments):
    with pytest.raises(SystemExit):
        _cli.main(["bench", *arguments])
    assert "--drawn" in capsys.readouterr().err.splitlines()[-1]


def test_one_wrong_element_fails_the_run(capsys, monkeypatch):
    right_sum = sk.sum

    def wrong_sum(*arguments):
        result = right_sum(*arguments)
        result[-1] += 0.01 if result.dtype.kind == "f" else 1
        return result

    monkeypatch.setattr(sk, "sum", wrong_sum)
    assert _cli.main([*ON_CPU, "--family", "reduce"]) == 1
    printed = capsys.readouterr().out
    assert (printed.count("WRONG"), printed.count(" ok ")) == (2, 3)


def test_json_and_chart_hold_every_case(capsys, tmp_path):
    chart = tmp_path / "chart.svg"
    assert _cli.main([*ON_CPU, "--json", "--plot", str(chart)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["group"] for row in report["rows"]] == [case.group for case in SMALL]
    for row in report["rows"]:
        assert len(row["peers"]) >= 2
        assert row["failed_peers"] == {}
        assert row["peers"][0]["speed_up"] <= row["peers"][1]["speed_up"]
        assert f">{row['group']}<" in chart.read_text()


def test_the_groups_of_a_family_stand_together():
    measured = [("scan", "cumsum"), ("reduce", "sum"), ("scan", "cumprod"), ("scan", "cumsum")]
    rows = [Row(*names, "", True, 1, 1, 1, "B/s", 1, [], {}) for names in measured]
    groups = Report("", {}, {}, rows).groups()
    assert [*groups.items()] == [("cumsum", rows[::3]), ("cumprod", [rows[2]]), ("sum", [rows[1]])]


def test_a_peer_that_cannot_run_is_named_and_left_out(capsys, monkeypatch, tmp_path):
    def broken(formula):
        return contenders.Contender(formula, convert=lambda *arrays: 1 / 0)

    monkeypatch.setattr(contenders, "cpu_torch", broken)
    monkeypatch.setattr(arenas.Roofline, "_fastest", lambda *arguments: 1.0)
    assert _cli.main([*ON_CPU, "--family", "masked", "--json", str(tmp_path / "out.json")]) == 0
    assert "dense PyTorch could not run" in capsys.readouterr().out
    [row] = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [peer["name"] for peer in row["peers"]] == ["dense NumPy"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(2.19e-5, "21.9 µs"), (9.996e-4, "1 ms"), (0.51, "510 ms"), (0.9996, "1 s"), (1.07, "1.07 s")],
)
def test_times_are_written_without_exponents(seconds, text):
    assert _duration(seconds) == text
