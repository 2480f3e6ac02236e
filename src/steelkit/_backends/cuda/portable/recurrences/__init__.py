"""Recurrences: any step in order, and the gated delta rule in chunks."""
