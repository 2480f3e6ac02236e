"""A file for each family: check the arguments, broadcast, merge axes, and state Problems."""
