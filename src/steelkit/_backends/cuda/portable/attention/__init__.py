"""Attention: the block mask, the forward pass, and the backward pass."""
