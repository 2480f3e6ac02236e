"""Quantized weights: their Ops and their gradients."""
