"""What `gather_mm` does around its product: checking and sorting indices, and taking matrices."""
