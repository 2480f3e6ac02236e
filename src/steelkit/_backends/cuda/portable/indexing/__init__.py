"""What `gather_mm` does around its product: sorting indices, and taking matrices by them."""
