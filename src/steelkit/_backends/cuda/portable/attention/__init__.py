"""Attention: the survey of a mask, the forward pass, and the backward pass."""
