"""PyTorch's tensors, and their subclasses, autocast, DTensor, graphs and autograd."""

from steelkit._frameworks.pytorch.compiled import ops as ops  # which registers them
from steelkit._frameworks.pytorch.layers import run as run
