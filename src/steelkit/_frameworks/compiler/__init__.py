"""`sk.compile`: a function of steelkit's calls, run as one Program.

1. `function` finds a call's signature, and for a new one runs the user's code on `stand_in`s.
2. The `recorder` lowers each call that it meets, and gathers their Problems.
3. A `replay` has those fused and planned, and runs them on the arrays of each later call.

If a framework is watching the arrays, the stand-ins hold them, and the code runs `call_by_call`.
"""
