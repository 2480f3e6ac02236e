"""Programs: what is kept of a first call, so that a repeated one only launches."""
