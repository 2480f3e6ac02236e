"""The expression language of user functions.

`trace` runs a function once on `symbols` and records a Trace, which has no types. `typing` turns a
Trace and the dtypes of a call into a Graph of `primitives`, which is what back ends compile and
`evaluate` interprets. A complex value becomes two floats, by the rules of `complexes`. `bounds`
tells what a mask can be over a whole tile. `derivatives` differentiates a Graph, into
`expressions`.
"""
