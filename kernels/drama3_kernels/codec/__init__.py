"""The codec's operations: `reference` in plain torch, `fast` in Triton.

Signals are [steps, channels]. Packets of many streams lie end to end on the step axis, and a
frame table (see `frames`) says which is which.
"""
