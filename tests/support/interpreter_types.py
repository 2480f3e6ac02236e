"""Triton's interpreter spends most of its time building the same few types, anew for each value.

Here each is built once, by Triton's own code. No check is left out, and no value changes.
"""

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def build_each_once():
    _remember_attributes(tl.block_type, lambda element, shape: (element.name, *_sizes(shape)))
    _remember_tensor_attributes()
    interpreter._get_np_dtype = _by_type(interpreter._get_np_dtype)
    broadcast = TritonSemantic.broadcast_impl_value

    def broadcast_if_needed(semantic, a, b):
        return (a, b) if a.sizes == b.sizes else broadcast(semantic, a, b)

    TritonSemantic.broadcast_impl_value = broadcast_if_needed


def _sizes(shape):
    return [getattr(size, "value", size) for size in shape]


def _by_type(function):
    """A cache by name, as Triton's types are slow to compare, and some cannot be hashed."""
    known = {}

    def cached(kind):
        if kind.name not in known:
            known[kind.name] = function(kind)
        return known[kind.name]

    return cached


def _remember_attributes(cls, key_of):
    build, known = cls.__init__, {}

    def initialise(self, *arguments):
        key = key_of(*arguments)
        if key not in known:
            build(self, *arguments)
            known[key] = vars(self)
        self.__dict__ = known[key]

    cls.__init__ = initialise


def _remember_tensor_attributes():
    build = tl.tensor.__init__

    @_by_type
    def attributes(kind):
        build(model := object.__new__(tl.tensor), None, kind)
        return vars(model) | {"sizes": _sizes(model.shape)}

    def initialise(self, handle, kind):
        vars(self).update(attributes(kind), handle=handle)

    tl.tensor.__init__ = initialise
