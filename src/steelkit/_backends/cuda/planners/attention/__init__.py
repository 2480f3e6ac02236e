"""Plans for attention: `forward` and `gradients`, on the portable kernels or those for Hopper."""
