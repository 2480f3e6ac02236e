"""Both passes of gather_mm and segmented_mm compile, with each way of grouping their indices."""

from unittest import mock

import pytest
import torch
from planning import A100, H100, RTX_4090, bf16, f32, f64, u32
from test_compile import compiled, no_two_calls_are_mixed_up  # noqa: F401

import steelkit as sk
from steelkit._cuda.planners import plan_for
from steelkit._ops import program


def experts(make, count, lhs=None, **options):
    matrices = make(2048, 1, 128), make(count, 128, 256)
    return matrices, lambda a, b: sk.gather_mm(a, b, lhs, u32(2048), **options)


CALLS = {
    "sorted": lambda: experts(bf16, 8, sorted_indices=True),
    "sorted-sparse": lambda: experts(f32, 9000, sorted_indices=True),
    "sorted-float64": lambda: experts(f64, 8, sorted_indices=True),
    "shuffled-sparse": lambda: experts(bf16, 9000),
    "few-tokens": lambda: (
        (f32(99, 1, 128), f32(2, 128, 256)),
        lambda a, b: sk.gather_mm(a, b, u32(3), u32(3)),
    ),
    "segments": lambda: (
        (bf16(4096, 512).T, bf16(4096, 512)),
        lambda a, b: sk.segmented_mm(a, b, u32(8, 2)),
    ),
}
CASES = [
    pytest.param(name, gpu, id=f"{name}-sm_{gpu.capability}", marks=marks)
    for name in CALLS
    for gpu in (H100, A100, RTX_4090)
    for marks in [() if (name, gpu) == ("sorted", H100) else pytest.mark.sweep]
]


@pytest.mark.parametrize(("name", "gpu"), CASES)
def test_both_passes_compile_and_fit(name, gpu):
    launches = []

    def record(problem, library, device):
        launches.extend(plan_for(problem, gpu).launches)
        return lambda slots: None

    matrices, function = CALLS[name]()
    with mock.patch.multiple(program, _prepare=record, _programs={}):
        out = function(*(x.requires_grad_() for x in matrices))
        torch.autograd.grad(out, matrices, torch.empty_like(out))
    assert len(launches) > 5
    for launch in launches:
        assert compiled(launch, gpu).binary.shared_bytes <= gpu.shared_bytes
