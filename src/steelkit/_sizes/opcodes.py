"""The instructions of a Formula."""

from enum import IntEnum


class Opcode(IntEnum):
    """Each has two operands, x and y. Ints live in registers, and Python's objects on a stack."""

    # These put their result in the next register. They round as Python does.
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, LESSER, GREATER = range(7)

    # Guards. If one does not hold, the sizes are of another class.
    IS_LESS, IS_AT_MOST, IS_EQUAL, IS_UNEQUAL = range(7, 11)

    INTEGER = 11  # pushes x as a Python int
    OBJECT = 12  # pushes the object at address x
    BYTES = 13  # pushes the x operands that follow the instruction, as one bytes object
    TUPLE = 14  # replaces the top x objects with their tuple
    CALL = 15  # replaces the top tuple with what the function at address x makes of it
    UNPACK = 16  # pops a tuple of x ints into the next registers
    RETURN = 17
