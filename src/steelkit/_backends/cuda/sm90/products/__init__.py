"""The sm90 GEMM: its producer, its consumers, and a loader for each format of `a`."""
