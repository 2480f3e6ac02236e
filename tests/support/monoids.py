"""Users' operators that several tests share, and the loop that says what they mean."""

import steelkit as sk


def choose(condition, x, y):
    """`where`, also on Python's numbers, without steelkit's types."""
    return (
        (x if condition else y)
        if type(condition) in (bool, int)
        else sk.math.where(condition, x, y)
    )


def decay(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def merge_moments(left, right):
    count = left[0] + right[0]
    share = right[0] / choose(count > 0, count, 1)
    gap = right[1] - left[1]
    return count, left[1] + gap * share, left[2] + right[2] + gap * gap * left[0] * share


def variance(x):
    stages = {"prologue": lambda x: (1, x, 0), "epilogue": lambda n, mean, squares: squares / n}
    return sk.reduce(merge_moments, x, (0, 0, 0), **stages)


def loop(combine, elements, identity):
    """Each carry, from left to right."""
    carries = [identity]
    for element in elements:
        carries.append(combine(carries[-1], element))
    return carries[1:]
