"""Plans for reductions, softmax and scans."""
