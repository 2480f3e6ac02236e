"""Sizes at run time. One run of a planner gives a Formula that plans a whole *class* of shapes.

The planner is given Sizes in place of ints. They compute as ints do, and record their arithmetic.
A comparison gives a plain bool, and records a *guard*. The class is all the shapes that pass the
guards. For those the planner would take the same branches, so the record gives the very same plan.

Any use that needs the number itself, such as `range` or `hash`, *pins* it: the guard is then that
it has this value. So code that knows nothing of Sizes is still right, but makes small classes.
"""

from steelkit._sizes.formulas import INT64, Formula, generalise
from steelkit._sizes.size import Size, at_least, at_most
from steelkit._sizes.steps import deferred, packed, recorded

__all__ = [
    "INT64",
    "Formula",
    "Size",
    "at_least",
    "at_most",
    "deferred",
    "generalise",
    "packed",
    "recorded",
]
