"""Products of a few rows that read the same input, which `schedule` then puts side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence

from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners import AnyProblem, has_short_epilogue
from steelkit._backends.cuda.planners.products.few_rows import (
    LEAST_COLUMNS,
    FewRowsProblem,
    streams_a_weight,
)
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View


def with_few_rows(problems: Sequence[AnyProblem], plan: Plan) -> Iterator[AnyProblem]:
    """If one's epilogue reads another's result, it becomes a map after both: a map is shorter than
    the start and the end of a product. The Plan gets the temporary for that.
    """
    suitable = {
        place: x
        for place, x in enumerate(problems)
        if isinstance(x, ProductProblem) and streams_a_weight(x, plan.hardware)
        if has_short_epilogue(x)
    }
    columns = Counter[View]()
    for each in suitable.values():
        columns[each.a] += each.sizes[1]
    inputs: dict[int | None, View] = {}  # by the slot of a product's result
    for place, problem in enumerate(problems):
        product = suitable.get(place)
        if product is None or columns[product.a] < LEAST_COLUMNS:
            yield problem
            continue
        if any(inputs.get(x.slot) == product.a for x in product.operands):
            sums = plan.temporary(product.out.shape, product.accumulator)
            yield FewRowsProblem(product.into(sums), columns[product.a])
            yield product.from_stored(sums)
        else:
            yield FewRowsProblem(product, columns[product.a])
            inputs |= {view.slot: product.a for view in product.outputs}
