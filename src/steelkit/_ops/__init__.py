"""A file for each family: check the arguments, broadcast, merge axes, and state Problems.

Each public function has two halves here. The first runs at every call: it makes the options
hashable, and passes them to `program.call` with the second, a `state_` function. That runs once for
each signature, sees only Views, and fills a `builder`.
"""
