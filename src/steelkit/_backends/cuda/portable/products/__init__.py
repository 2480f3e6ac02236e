"""Matrix products. A *loader* for each operand's format feeds `gemm`, which follows a schedule."""
