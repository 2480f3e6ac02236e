"""The GEMM, which also takes block masks, packed weights and segments."""
