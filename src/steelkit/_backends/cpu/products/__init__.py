"""Matrix products: dense, block-masked, with packed weights, and over segments."""
