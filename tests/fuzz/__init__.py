"""Fuzzing: Hypothesis draws calls, and each is held to a reference. `make fuzz` is the long run.

`draws` makes shapes, values and layouts, `functions` user functions, and `operators` has combines.
Each family's module makes a `Call` of them, with the `Estimate` of its results. `peers` asks NumPy,
PyTorch and MLX. `gradients` holds those calls to PyTorch's autograd, and `loops` holds user
functions to plain Python. `programs` draws chains of calls for `sk.compile`. The calls that
test batch invariance are in `support.invariance`.
"""

# A *shard* is one run of Hypothesis. After ten examples, that mostly repeats them with one change.
FORMS = 10
REPEATS = 10  # calls of each form, with other sizes and values
