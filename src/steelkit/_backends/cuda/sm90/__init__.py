"""Warp-specialised kernels for sm_90, in Gluon.

They are persistent: a program stays on each SM, and takes one work tile after another. Its producer
warp loads blocks by TMA into `pipelines` in shared memory. Its consumer warpgroups multiply them on
the tensor cores, and `stores` writes their results, also by TMA. The warps talk through `barriers`
and the `tile_scheduler`. `traits` says how many there are, and `layouts` which thread holds what.
"""
