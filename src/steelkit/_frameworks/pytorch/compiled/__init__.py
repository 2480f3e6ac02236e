"""Calls in a graph of torch.compile or torch.export.

`recording` writes a Call as text (`descriptions`), and passes that to one of the registered `ops`.
"""
