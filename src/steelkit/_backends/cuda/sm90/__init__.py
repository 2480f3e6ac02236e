"""Kernels for sm_90, in Gluon, with warps that each have one job.

One program stays on each processor. Its *feeder*, a single warp, copies the blocks of tile after
tile into `rings` of shared memory by TMA. Its *teams* of warps multiply those on the tensor cores,
and `stores` sends their results out by TMA too. They talk through `barriers` and `tickets`.
`crews` says how many there are of each, and `layouts` which thread holds what.
"""
