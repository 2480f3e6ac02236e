"""Attention: its Op, its user functions and its gradients."""
