"""Calls in a graph of torch.compile or torch.export.

The compiler traces the `stand_ins`, which run user `functions` on Symbols and end in `recording`.
That writes the Call as text (`descriptions`), for one of the registered `ops`, whose results have
the `shapes` that the text implies. Only `ops` is loaded before something is compiled.
"""
