"""The mixture of experts, on block-FP8 weights. `layer` launches the rest."""
