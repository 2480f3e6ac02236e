"""The Builder that a first call fills in, and the Program that is kept for repeated calls."""
