"""How the work of a call is divided over a mesh.

An Op's Equation gives each axis of the work a label. A Split gives each dimension of the mesh one
label to cut, or none. That decides every placement. Along a dimension of the mesh,

    an array with its label     is sharded, and so is its gradient;
    an argument without it      is replicated, and its gradient is a partial sum;
    a result without it         is a partial sum, and its gradient is replicated.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from steelkit._frameworks.pytorch.distributed.shards import Placements, from_local, to_local
from steelkit._integers import ceil_div
from steelkit._ops.op import Label, Labels

PIECE = "piece"  # the label of an axis with an element for each rank that shares in a sum


@dataclass(frozen=True)
class Split:
    mesh: DeviceMesh
    cuts: tuple[Label, ...]  # for each dimension of the mesh
    sizes: Mapping[Label, int]  # of each label

    @classmethod
    def choose(
        cls,
        sizes: Mapping[Label, int],
        arguments: Sequence[tuple[Any, Labels]],
        tolls: Mapping[Label, float] = {},
    ) -> "Split":
        """Of the labels along which arguments are sharded already, those that send fewest bytes.

        `tolls` has the bytes that combining results would send, or inf for a label to keep whole.
        """
        labelled = [(x, _align(x, y, sizes)) for x, y in arguments if isinstance(x, DTensor)]

        def best_cut(dim: int) -> Label:
            sharded = [
                (labels[placement.dim], x.numel() * x.itemsize)
                for x, labels in labelled
                if type(placement := x.placements[dim]) is Shard  # a strided one must move anyway
            ]
            sent = {
                cut: tolls.get(cut, 0) + sum(size for label, size in sharded if label != cut)
                for cut, _ in sharded
                if cut is not None and tolls.get(cut) != math.inf
            }
            return min(sent, key=sent.__getitem__, default=None)

        mesh = labelled[0][0].device_mesh
        return cls(mesh, tuple(map(best_cut, range(mesh.ndim))), sizes)

    def divides(self, *labels: Label) -> bool:
        return any(label in self.cuts for label in labels)

    def without(self, *labels: Label) -> "Split":
        return replace(self, cuts=tuple(None if cut in labels else cut for cut in self.cuts))

    def in_pieces(self, *labels: Label) -> "Split":
        """With PIECE in place of these labels. Pieces count in the order of the mesh."""
        cuts = tuple(PIECE if cut in labels else cut for cut in self.cuts)
        count = math.prod(self.mesh.size(dim) for dim, cut in enumerate(cuts) if cut == PIECE)
        return Split(self.mesh, cuts, {**self.sizes, PIECE: count})

    def span(self, label: Label) -> range:
        """The positions along an axis that are this rank's."""
        return self._span(label, self.sizes[label], self.mesh.get_coordinate() or ())

    def piece(self, *labels: Label) -> int:
        """This rank's."""
        return self.in_pieces(*labels).span(PIECE).start

    def occupied_pieces(self, *labels: Label) -> list[int]:
        """Those that are not empty."""
        return [
            piece
            for piece, place in enumerate(self._places(labels))
            if all(self._span(label, self.sizes[label], place) for label in labels)
        ]

    def starts_at_multiples(self, label: Label, grain: int) -> bool:
        spans = (self._span(label, self.sizes[label], place) for place in self._places([label]))
        return all(span.start % grain == 0 for span in spans if span)

    def lines_up(self, label: Label, grain: int) -> bool:
        """Whether the shards of an axis with an element for each `grain` positions match these."""
        size = self.sizes[label]
        return all(
            _covering(self._span(label, size, place), grain)
            == self._span(label, ceil_div(size, grain), place)
            for place in self._places([label])
        )

    def local(self, x: Any, labels: Labels, grains: Mapping[Label, int] = {}) -> Any:
        """The part of an argument that this rank works on. What is no DTensor passes through.

        Along a label in `grains`, an element serves that many positions, maybe of several ranks.
        """
        if not isinstance(x, DTensor):
            return x
        labels = _align(x, labels, self.sizes)
        ragged = [y for y, grain in grains.items() if y in labels and not self.lines_up(y, grain)]
        sharded = [None if label in ragged else label for label in labels]
        part = to_local(x, self.placements(sharded), self.placements(sharded, Partial()))
        for label in ragged:
            needed = _covering(self.span(label), grains[label])
            part = part.narrow(labels.index(label), needed.start, len(needed))
        return part

    def whole(self, part: Tensor, labels: Labels) -> DTensor:
        """The result of which this is a rank's part."""
        pairs = zip(labels, part.shape, strict=True)
        shape = [size if label is None else self.sizes[label] for label, size in pairs]
        placements = self.placements(labels, Partial()), self.placements(labels)
        return from_local(part, self.mesh, shape, *placements)

    def placements(self, labels: Labels, otherwise: Placement | None = None) -> Placements:
        def along(cut: Label) -> Placement:
            if cut is None:
                return Replicate()
            return Shard(labels.index(cut)) if cut in labels else otherwise or Replicate()

        return tuple(map(along, self.cuts))

    def _span(self, label: Label, size: int, place: Sequence[int]) -> range:
        span = range(size)
        for dim, cut in enumerate(self.cuts):
            if cut == label:
                span = chunk(span, self.mesh.size(dim), place[dim])
        return span

    def _places(self, labels: Collection[Label]) -> Iterator[Sequence[int]]:
        """Coordinates in the mesh, one for each piece."""
        counts = (self.mesh.size(dim) if cut in labels else 1 for dim, cut in enumerate(self.cuts))
        return itertools.product(*map(range, counts))


def chunk(span: range, count: int, index: int) -> range:
    """As DTensor shards: full chunks first, so the last ones may be short or empty."""
    size = ceil_div(len(span), count)
    return span[index * size : (index + 1) * size]


def _covering(span: range, grain: int) -> range:
    return range(span.start // grain, ceil_div(span.stop, grain)) if span else range(0)


def _align(x: Tensor, labels: Labels, sizes: Mapping[Label, int]) -> list[Label]:
    """A label for each axis, but None for those that are broadcast."""
    padded = [*[None] * x.ndim, *labels][len(labels) :]
    pairs = zip(padded, x.shape, strict=True)
    return [None if size == 1 and sizes.get(label) != 1 else label for label, size in pairs]
