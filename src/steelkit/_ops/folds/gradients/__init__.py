"""The gradients of reductions, softmax and scans."""
