"""Products whose matrices are picked by indices: their Ops and their gradients."""
