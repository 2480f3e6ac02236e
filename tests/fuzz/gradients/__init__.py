"""The gradients that drawn calls must have: PyTorch's autograd of a plain formula, in float64.

`bounded` has the tensor that carries a bound on the error through both passes. `steps` has what
PyTorch lacks or gets wrong at extreme values. The other modules have each family's formulas.
"""
