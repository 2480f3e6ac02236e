"""Reductions and scans: the kernels of a Fold."""
