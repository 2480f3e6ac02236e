"""Plans for attention: `forward` and `gradients`, on the portable kernels or the sm90 ones."""
