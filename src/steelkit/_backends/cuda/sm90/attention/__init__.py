"""Attention's forward and backward passes, and the warps that feed them."""
