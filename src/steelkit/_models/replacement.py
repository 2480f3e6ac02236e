"""A piece of a model, replaced by a Formula of ours that has been seen to agree with it.

A name or a shape only suggests Formulas. Before the first call of each kind, they are tried
against the model's own code on a small input, and the first that gives the same is kept.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

import steelkit as sk
from steelkit import _debug
from steelkit._frameworks.compiler.function import Compiled
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._frameworks.signatures import is_cacheable, signer
from steelkit._models import observers, speed
from steelkit._models.fallback import with_fallback
from steelkit._models.tape import Tape, Untraceable, tape_of

Tensors = Sequence[Any]  # in the order of a Formula's `axes`, with None for those that are absent
Runner = Callable[..., Any]

_MAX_SIGNATURES = 4096
_judged: dict[Hashable, Runner | None] = {}
_TOLERANCE = 1e-4  # of a result's largest value. Each side rounds some hundred times, to float32.


def fixed(**items: Any) -> Mapping[str, Any]:
    return MappingProxyType(items)


class Formula(ABC):
    # Each tensor has a letter for each axis, and a `*` for any leading ones. The trial cuts those
    # and the `long` ones, and keeps the call's own sizes for the rest.
    axes: ClassVar[Mapping[str, str]]
    long: ClassVar[Mapping[str, int]] = fixed(B=2, T=5)
    is_program = True  # whether `run` also takes the stand-ins of sk.compile
    needs_fallback = True

    @abstractmethod
    def run(self, dtypes: tuple[Any, ...], /, *tensors: Any) -> Any:
        """A tensor, a tuple of tensors and Nones, or None to decline. `dtypes` are the results'."""

    @abstractmethod
    def wins(self, *tensors: Any) -> bool: ...

    def tokens(self, first: Tensor) -> int:
        letters = next(iter(self.axes.values()))
        if letters.startswith("*"):
            return math.prod(first.shape[: 1 - len(letters)])
        return math.prod(y for x, y in zip(letters, first.shape, strict=True) if x in "BT")

    def example(self, name: str, normal: Tensor, shapes: dict[str, Any]) -> Tensor:
        """An input for the trial, from one of standard normal numbers."""
        return normal


class Judgements:
    """What was decided for each signature, since deciding would double a small call's time."""

    def __init__(self, judge: Callable[[Tensors], Runner | None]) -> None:
        self._judge = judge

    def __call__(self, tensors: list[Any]) -> Any:
        """The result, or None if the model's own code should make it."""
        signature = signer()(self, None, None, (), tensors)
        try:
            runner = _judged[signature]
        except KeyError:
            if tape := tape_of(tensors):
                return self._record(tape, tensors)
            are_plain = all(x is None or observers.is_plain(x) for x in tensors)
            runner = self._judge(tensors) if are_plain else None
            if len(_judged) >= _MAX_SIGNATURES:
                _judged.clear()
            if is_cacheable(signature) and are_plain:
                _judged[signature] = runner
        return runner and runner(*tensors)

    def _record(self, tape: Tape, tensors: list[Any]) -> Any:
        if not isinstance(runner := self._judge([*map(tape.read, tensors)]), Compiled):
            raise Untraceable("a piece of it is left alone")
        return tape.compute(runner.function, *tensors)


def replacement(label: str, stock: Runner, formulas: Sequence[Formula]) -> Judgements:
    """`stock` takes the Formulas' tensors, and depends on nothing else."""
    if not formulas:
        return Judgements(lambda _: None)

    @functools.cache
    def tried(shapes: tuple[Any, ...], dtypes: tuple[Any, ...], *setting: Any) -> Any:
        found = _trial(stock, formulas, shapes, dtypes, setting[0])
        verdict = f"runs as {found[0]}" if found else "is left alone: no formula gives its results"
        _debug.log(_debug.PLANS, f"accelerate: {label} {verdict}")
        return found and (*found, sk.compile(functools.partial(found[0].run, found[1])))

    def judge(tensors: Tensors) -> Runner | None:
        x, shapes = tensors[0], _cut(formulas[0], tensors)
        if (
            x is None
            or shapes is None
            or not speed.can_win(*tensors)
            or not formulas[0].wins(*tensors)
        ):
            return None
        dtypes = tuple(y if y is None else y.dtype for y in tensors)
        cast = speed.working_dtype(x.new_empty(0, dtype=torch.float32))
        if not (found := tried(shapes, dtypes, x.device, cast)):
            return None
        formula, dtypes, program = found
        if any(map(needs_gradient, tensors)):
            return functools.partial(_run_watched, formula, dtypes, stock)
        is_program = formula.is_program and speed.is_step(formula.tokens(x))
        return program if is_program else functools.partial(formula.run, dtypes)

    return Judgements(judge)


def _run_watched(formula: Formula, dtypes: tuple[Any, ...], stock: Runner, *tensors: Any) -> Any:
    if (found := formula.run(dtypes, *tensors)) is None or not formula.needs_fallback:
        return found
    outs = iter(with_fallback(_results(found), lambda *x: _results(stock(*x)), tensors))
    return tuple(x if x is None else next(outs) for x in found) if _is_tuple(found) else next(outs)


def _is_tuple(found: Any) -> bool:
    return isinstance(found, tuple)


def _results(found: Any) -> list[Tensor]:
    return [x for x in found if x is not None] if _is_tuple(found) else [found]


def _cut(formula: Formula, tensors: Tensors) -> tuple[Any, ...] | None:
    """The trial's shapes, or None if the tensors do not have the Formula's axes."""
    sizes: dict[Hashable, int] = {}
    shapes: list[Any] = []
    for letters, x in zip(formula.axes.values(), tensors, strict=True):
        if x is None:
            shapes.append(None)
            continue
        leading = range(x.ndim - len(letters) + 1) if letters.startswith("*") else ()
        names = [*leading, *letters.lstrip("*")]
        if len(names) != x.ndim or 0 in x.shape:
            return None
        axes = [*zip(names, x.shape, strict=True)]
        if any(sizes.setdefault(name, size) != size for name, size in axes):
            return None
        cut: dict[Any, int] = {**formula.long, **{at: 2 + at for at in leading}}
        shapes.append(tuple(cut.get(name, size) if size > 1 else 1 for name, size in axes))
    return tuple(shapes)


@torch.no_grad()
def _trial(
    stock: Runner, formulas: Sequence[Formula], shapes: Any, dtypes: Any, device: torch.device
) -> tuple[Formula, tuple[Any, ...]] | None:
    """The Formula that agrees with `stock` in float32, and the dtypes that `stock` gives."""
    generator = torch.Generator("cpu").manual_seed(0)
    named = dict(zip(formulas[0].axes, shapes, strict=True))

    def example(name: str, shape: Any) -> Tensor:
        normal = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return formulas[0].example(name, normal, named)

    given: list[Any] = [
        None if shape is None else example(name, shape) for name, shape in named.items()
    ]
    try:
        cast = [x if x is None else x.to(device, y) for x, y in zip(given, dtypes, strict=True)]
        results = tuple(x.dtype for x in _results(stock(*cast)))
        with torch.autocast("cpu", enabled=False):
            wanted = stock(*(x if x is None else x.clone() for x in given))
    except Exception:  # whatever it refuses, it will also be the one to refuse in the real call
        return None
    with torch.autocast("cpu", enabled=False):
        singles = (torch.float32,) * len(results)
        agreeing = (x for x in formulas if _agree(x.run(singles, *given), wanted))
        return next(((formula, results) for formula in agreeing), None)


def _agree(found: Any, wanted: Any) -> bool:
    if _is_tuple(found) and _is_tuple(wanted):
        return len(found) == len(wanted) and all(map(_agree, found, wanted))
    if not (isinstance(found, Tensor) and isinstance(wanted, Tensor)):
        return found is None and wanted is None
    bound = _TOLERANCE * float(wanted.abs().max())
    is_alike = found.shape == wanted.shape and 0 < bound < math.inf
    return is_alike and bool(((found - wanted).abs() <= bound).all())
