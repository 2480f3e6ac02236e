"""What is kept of earlier calls: a Formula for each class of shapes.

A call's *family* is all of its signature but the sizes. A family is divided into classes.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from steelkit._sizes import Formula

MAX_CLASSES = 2048  # each keeps its kernels loaded
MAX_CLASSES_IN_FAMILY = 128  # they are tried one after another
MAX_SIGNATURES = 2048  # in each cache of what a framework prepares for one exact shape


class Cache(dict[Hashable, Callable[[bytes], Any]]):
    """By family, the function from a call's sizes to its object, or to None for a new class.

    Classes go one at a time, the oldest first. Threads that race can only lose a class.
    """

    def __init__(self) -> None:
        self._classes: deque[tuple[Hashable, Formula]] = deque()
        self._formulas: dict[Hashable, list[Formula]] = {}

    def add_class(self, family: Hashable, new: Formula) -> Callable[[bytes], Any]:
        """Returns the family's function, which tries the new class first."""
        self._classes.append((family, new))
        if len(self._classes) > MAX_CLASSES:
            its_family, oldest = self._classes.popleft()
            if others := [x for x in self._formulas.get(its_family, ()) if x is not oldest]:
                self._keep(its_family, others)
            else:
                self._formulas.pop(its_family, None)
                self.pop(its_family, None)
        return self._keep(family, [new, *self._formulas.get(family, ())][:MAX_CLASSES_IN_FAMILY])

    def _keep(self, family: Hashable, formulas: list[Formula]) -> Callable[[bytes], Any]:
        from steelkit._runtime.evaluator import function_of  # which loads LLVM

        self._formulas[family] = formulas
        self[family] = function = function_of(formulas)
        return function
