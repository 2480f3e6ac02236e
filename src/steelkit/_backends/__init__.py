"""The back ends. Each plans Problems for its hardware, and loads the Plan to be run."""

from collections.abc import Sequence

from steelkit import _invariance
from steelkit._backends.plan import Step
from steelkit._extras import require
from steelkit._ir.library import Device, Library
from steelkit._ir.problems import MapProblem, Problem, ScanProblem, TakeProblem, TargetProblem
from steelkit._ir.view import View


def prepare(
    problems: Sequence[Problem], temporaries: Sequence[View], library: Library, device: Device
) -> Step:
    """What solves the Problems in order, on slots that hold this library's arrays.

    The back end finds memory for the `temporaries`, so their slots hold nothing. If the Problems
    have Sizes, the result is `deferred`.
    """
    # Back ends load LLVM and Triton, so they are imported on first use.
    if device.kind == "cuda":
        _refuse_invariance(problems)
        require("cuda", "cuda.bindings", "triton")
        from steelkit._backends import cuda

        return cuda.prepare(problems, temporaries, library, device)
    from steelkit._backends import cpu

    return cpu.prepare(problems, temporaries, library, device)


def prepare_program(
    problems: Sequence[Problem],
    temporaries: Sequence[View],
    library: Library,
    device: Device,
    captured: frozenset[int],
    aliased: frozenset[int],
) -> Step:
    """Like `prepare`, for a compiled program. It has no Sizes, and may write to its arguments.

    The arrays in the `captured` slots seldom move. Only the `aliased` may overlap one that is
    written.
    """
    if device.kind == "cuda":
        require("cuda", "cuda.bindings", "triton")
        _refuse_invariance(problems)
        from steelkit._backends import cuda

        return cuda.prepare_program(problems, temporaries, library, device, aliased)
    from steelkit._backends import cpu

    return cpu.prepare(problems, temporaries, library, device, can_restart=False)


def _refuse_invariance(problems: Sequence[Problem]) -> None:
    exempt = MapProblem, ScanProblem, TakeProblem, TargetProblem
    if _invariance.is_on() and not all(isinstance(problem, exempt) for problem in problems):
        raise ValueError(
            "batch invariance is kept only on a CPU, since the GPU's kernels choose the order of "
            "a sum by the whole shape; make this call outside sk.batch_invariant()"
        )
