"""The portable kernels, in Triton, with a folder for each family.

They share `operands`, which reads and writes strided arrays, and `matrices`, which loads and
multiplies blocks. Grids have one axis, because only the first can count past 65535. A kernel's int
arguments are all 32 bits wide or all 64, and its indices take their type.
"""
