"""Attention's forward and backward passes, with their tile schedulers and producers."""
