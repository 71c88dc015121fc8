"""`sglang-drama3 tune`: chooses the kernels' tiles by timing them on this card."""
