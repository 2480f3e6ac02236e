"""JAX's arrays and transforms. Each call is part of an XLA program, even outside `jax.jit`."""

from steelkit._frameworks.jax.transforms import run as run
