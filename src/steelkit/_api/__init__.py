"""The public functions: signatures and docstrings. Each passes its arguments to its Op."""
