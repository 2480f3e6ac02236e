"""`steelkit bench`, on small shapes. Nothing here depends on a time."""

import pytest
from backends import has_gpu

import steelkit as sk
from steelkit import _cli
from steelkit._bench import arenas, cases, trials
from steelkit._dtypes import DType

F32, BF16 = DType.float32, DType.bfloat16
SMALL = [
    cases.Case(family, lambda arena, kind=kind, sizes=sizes: kind(arena, *sizes), is_quick=True)
    for family, kind, *sizes in [
        ("gemm", trials.product, BF16, 40, 24, 56, "tn"),
        ("gemm", trials.product_with_gelu, F32, 40, 24, 56),
        ("masked", trials.masked_product, F32, 1, 300, 200, "nt", 64),
        ("attention", trials.causal_attention, BF16, 1, 2, 70, 64),
        ("attention", trials.decoding, BF16, 4, 2, 300, 64),
        ("scan", trials.along_axis, "cummax", F32, (30, 50), 0),
        ("scan", trials.along_axis, "logcumsumexp", F32, (30, 50), 1),
        ("scan", trials.recurrence, F32, 2, 30, 20),
        ("reduce", trials.along_axis, "sum", F32, (30, 50), 1),
        ("reduce", trials.along_axis, "max", F32, (1500,), 0),
        ("reduce", trials.along_axis, "softmax", F32, (30, 50), 1),
    ]
]


@pytest.fixture(autouse=True)
def small_and_brief(monkeypatch):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(cases.CASES, device, SMALL)
    monkeypatch.setattr(arenas.CpuArena, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(arenas.CpuArena, "_STINT_SECONDS", 0.002)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
def test_every_kind_of_case_is_checked_and_timed(capsys, device):
    assert _cli.main(["bench", "--quick", "--device", device]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if " ok " in line]
    assert len(rows) == len(SMALL)
    assert all(" ms " in row for row in rows)


def test_one_wrong_element_fails_the_run(capsys, monkeypatch):
    right_sum = sk.sum

    def wrong_sum(*arguments):
        result = right_sum(*arguments)
        result[-1] += 0.01
        return result

    monkeypatch.setattr(sk, "sum", wrong_sum)
    assert _cli.main(["bench", "--quick", "--device", "cpu", "--family", "reduce"]) == 1
    printed = capsys.readouterr().out
    assert (printed.count("WRONG"), printed.count(" ok ")) == (1, 2)


def test_asking_for_a_missing_gpu_says_what_is_needed(capsys, monkeypatch):
    monkeypatch.setattr(arenas, "has_gpu", lambda: False)
    with pytest.raises(SystemExit):
        _cli.main(["bench", "--device", "cuda"])
    assert "[cuda]" in capsys.readouterr().err
