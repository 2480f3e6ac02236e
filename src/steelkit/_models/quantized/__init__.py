"""Models with quantized weights. Only the subpackage needs transformers.

A module is quantized by giving it a subclass, so its hooks, its name and `isinstance` stay as they
are. Pickles name these subclasses, `_blank` and the quantizer, so those must not move.
"""
