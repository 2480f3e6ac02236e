"""MLX's arrays, and its gradients."""

from steelkit._frameworks.mlx import arrays as arrays  # which registers the adapter
from steelkit._frameworks.mlx.transforms import run as run
