"""Ways to run the model with no scheduler, for the self-check, `verify`, `tune` and benchmarks."""
