"""Reductions and scans: their Ops, their operators and their gradients."""
