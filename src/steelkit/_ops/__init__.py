"""The operations, with a folder for each family: its Ops, their lowering and their gradients.

`op` says what an Op declares. Nothing here knows an array library or a framework.
"""
