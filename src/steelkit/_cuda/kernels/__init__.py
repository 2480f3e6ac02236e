"""The Triton kernels, one to a file, and the parts that they share.

`operands` reads and writes strided arrays, `folds` applies the operator of a reduction or scan,
`matrices` moves and multiplies blocks, `products` stores them through an epilogue, `softmax` holds
the state of attention's rows, and `score_gradients` what its backward kernels share.

Grids have one axis, the only one that can count past 65535. A kernel's ints are all 32 bits wide
or all 64, and it takes the type of its indices from them.
"""
