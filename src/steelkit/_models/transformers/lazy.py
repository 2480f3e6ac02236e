"""Tensors that transformers' models pass around, but seldom read."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """Its first use computes a plain tensor, which takes its place in that and every later use."""

    READS_NO_ELEMENT: ClassVar[tuple[Any, ...]] = ()  # the uses that do not count

    make: Callable[[], Tensor]
    array: Tensor | None  # once there is one it is the truth, as its user may have written to it

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Self:
        # NaN, so that whatever read it behind the back of __torch_function__ would be found out.
        stand_in = torch.full((), torch.nan, dtype=dtype, device=device)
        lazy: Self = Tensor._make_subclass(cls, stand_in.expand(shape))
        lazy.array = None
        return lazy

    def made(self) -> Tensor:
        if self.array is None:
            self.array = self.make()
        return self.array

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in cls.READS_NO_ELEMENT:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.made, (args, kwargs))
        return function(*args, **kwargs)
