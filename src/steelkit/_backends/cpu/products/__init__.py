"""Matrix products. GEMM and the two GEMVs each work with any loader and any schedule."""
