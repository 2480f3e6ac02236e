"""Maps, and functions that reduce along a row and map over it in turn."""
