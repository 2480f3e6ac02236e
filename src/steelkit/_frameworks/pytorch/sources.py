"""The tensors behind those that a compiled function captures, as `w` is behind `w.T`.

One may later get other memory or need a gradient, and what was made from it would not show that.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch._C import _has_storage
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


@contextlib.contextmanager
def gathered() -> Iterator[Mapping[int, Tensor]]:
    with _Sources() as mode:
        yield mode.found


class _Sources(TorchFunctionMode):
    def __init__(self) -> None:
        self.found = weakref.WeakValueDictionary[int, Tensor]()  # so temporaries drop out

    def __torch_function__(
        self, function: Any, kinds: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        if _tensors(result):
            self.found.update({id(x): x for x in _tensors((arguments, keywords))})
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and _has_storage(x)]
