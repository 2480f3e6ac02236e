"""Dense and block-masked products: their Ops and their gradients."""
