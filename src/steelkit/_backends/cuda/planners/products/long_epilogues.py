"""An epilogue that is too long to fuse, as a map after its product.

A GEMM unrolls its epilogue for a hundred elements in each thread, so a long one takes Triton many
minutes. A map takes as few elements as it can afford.
"""

from dataclasses import replace

from steelkit._backends.cuda.plan import Plan
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import MapProblem, ProductProblem

_MAX_FUSED_NODES = 128  # which take half a minute to compile for Hopper
_MAX_FUSED_OPERANDS = 16


def has_long_epilogue(problem: ProductProblem) -> bool:
    nodes, operands = len(problem.epilogue.nodes), len(problem.operands)
    return nodes > _MAX_FUSED_NODES or operands > _MAX_FUSED_OPERANDS


def without_epilogue(plan: Plan, problem: ProductProblem) -> tuple[ProductProblem, MapProblem]:
    """The product alone, not yet rounded, and the map that finishes it."""
    product = plan.temporary(problem.out.shape, problem.accumulator)
    bare = replace(problem, out=product, epilogue=identity_graph([product.dtype]), operands=())
    return bare, MapProblem.arranged(problem.epilogue, [product, *problem.operands], [problem.out])
