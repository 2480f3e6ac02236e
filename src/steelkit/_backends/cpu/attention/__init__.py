"""Attention: the forward pass for many queries and for few, and the backward pass."""
