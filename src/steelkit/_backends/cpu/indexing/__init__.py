"""Checking and sorting indices, and taking matrices by them."""
