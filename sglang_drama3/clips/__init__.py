"""A reference clip's way from its own rate to the codec's."""
