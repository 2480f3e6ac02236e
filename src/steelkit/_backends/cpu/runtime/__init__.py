"""What runs a Plan: kernels and their arguments, the entry from Python, and the threads."""
