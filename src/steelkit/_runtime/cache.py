"""What is kept of earlier calls: an object for each signature, and a function for each class.

A signature's *family* is all of it but the sizes. A family is divided into classes of shapes, each
with a function that makes the object for any of its signatures in a few microseconds.
"""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

MAX_SIGNATURES = 2048
MAX_CLASSES = 2048  # each keeps its kernels loaded
MAX_CLASSES_IN_FAMILY = 128  # they are tried one after another

T = TypeVar("T")
ShapeClass: TypeAlias = Callable[[Any], Any]  # from sizes to their object, or to None


class Cache(dict[Hashable, Any]):
    """Entries go one at a time, the oldest first. Threads that race can only lose an entry."""

    def __init__(self) -> None:
        self._signatures: deque[Hashable] = deque()
        self._met_once: set[int] = set()  # the hashes of recent signatures that were not kept
        self._classes: deque[tuple[Hashable, ShapeClass]] = deque()
        self._families: dict[Hashable, tuple[ShapeClass, ...]] = {}  # the last used class first

    def remember(self, signature: Hashable, value: T) -> T:
        self._signatures.append(signature)
        self[signature] = value
        if len(self._signatures) > MAX_SIGNATURES:
            self.pop(self._signatures.popleft(), None)
        return value

    def instance(self, signature: Hashable, family: Hashable, sizes: Any) -> Any:
        """The object for a new signature, if it is in a known class; else None."""
        classes = self._families.get(family, ())
        for at, each in enumerate(classes):
            if (found := each(sizes)) is not None:
                if at:
                    self._families[family] = each, *classes[:at], *classes[at + 1 :]
                return self.remember(signature, found) if self._pays(signature, found) else found
        return None

    def _pays(self, signature: Hashable, found: Any) -> bool:
        """Keeping every passing shape would evict the busy ones, and costs as much as making it."""
        mark = hash(signature)
        if mark in self._met_once or getattr(found, "is_slow_to_make", False):
            return True
        if len(self._met_once) >= MAX_SIGNATURES:
            self._met_once.clear()
        self._met_once.add(mark)
        return False

    def add_class(self, family: Hashable, new: ShapeClass) -> None:
        self._classes.append((family, new))
        self._families[family] = (new, *self._families.get(family, ()))[:MAX_CLASSES_IN_FAMILY]
        if len(self._classes) > MAX_CLASSES:
            family, oldest = self._classes.popleft()
            if others := tuple(x for x in self._families.get(family, ()) if x is not oldest):
                self._families[family] = others
            else:
                self._families.pop(family, None)
