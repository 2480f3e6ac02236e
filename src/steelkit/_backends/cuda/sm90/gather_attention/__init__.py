"""Attention's forward pass for decoding and for wide heads. `kernel` says how its parts fit."""
