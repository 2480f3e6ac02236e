"""Ways to tell LLVM and ptxas where to compute a value. Only the last changes the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from steelkit._backends.cuda.sm90.barriers import assembly


@gluon.jit
def recomputed(number):
    """What is derived from this int is computed here, and not hoisted out of a loop."""
    return assembly("mov.b32 $0, $1;", (number,)).to(gl.to_tensor(number).dtype)


@gluon.jit
def pinned(values):
    """These floats are computed here, and not put off until they are used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def subtract_if(is_needed, values, shift):
    """Behind a real branch. ptxas would turn an `if` into predicates, which take issue slots."""
    while is_needed:
        values -= shift
        is_needed = recomputed(0) != 0
    return values
