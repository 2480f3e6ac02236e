"""What torch.compile traces."""
