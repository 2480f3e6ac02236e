"""Differential fuzzing: Hypothesis draws calls, and each is held to a reference and to its peers.

`draws` makes shapes, values and layouts, and `functions` user functions. Each family's module makes
a `Call` of them, with the `Estimate` of its results. `peers` asks NumPy, PyTorch and MLX.
"""

# A *shard* is one run of Hypothesis. After ten examples, that mostly repeats them with one change.
FORMS = 10
REPEATS = 10  # calls of each form, with other sizes and values
