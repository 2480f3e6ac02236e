"""The portable kernels, in Triton, with a folder for each family.

All share `operands`, which reads and writes strided arrays, and `matrices`, which moves and
multiplies blocks.

Grids have one axis, the only one that can count past 65535. A kernel's ints are all 32 bits wide
or all 64, and it takes the type of its indices from them.
"""
