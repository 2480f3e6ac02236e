"""User functions, held to a plain left-to-right loop on Python's numbers.

Nothing here knows steelkit's typing rules: a result of any dtype is right if it has the loop's
value. `calls` draws the calls and has the loops. Each runs once more on the numbers of `rounding`,
which tell how far a result may be off.
"""
