"""The start-up check: each GPU kernel beside its reference, on this card and these weights."""
