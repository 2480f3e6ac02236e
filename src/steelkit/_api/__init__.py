"""The public functions: signatures and docstrings. The work is done in `_ops`."""
