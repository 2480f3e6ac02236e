"""Users' arrays, reduced to what kernels need: an adapter for each library, and Views."""
