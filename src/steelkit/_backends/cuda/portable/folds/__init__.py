"""Reductions and scans: the kernels of a Fold, whose operator `carries` applies."""
