"""Gradients, for any framework: reverse mode over the Problems that a call states.

Each kind of Problem has a rule, which states the Problems of its backward pass on a `tape`. So a
backward pass is a call like any other: it is planned once, and can be differentiated in turn.
`pullback` is all that a framework needs.
"""
