"""The array libraries. Each has a file or folder, with its arrays and its transforms side by side.

A call comes in at `dispatch`, passes through the framework that is watching it, if any, and ends
in `plain`. No framework knows a particular function: each reads what the Op declares.
"""
