"""The operations of `reference` as Triton kernels, chained by programmatic dependent launch.

A step of one row has kernels of its own, which use no tensor cores and fold in every norm.
"""

from drama3_kernels.fused.attention import attention
from drama3_kernels.fused.deltanet import deltanet
from drama3_kernels.fused.dense import accumulate, logits, project, tower_step
from drama3_kernels.fused.embedding import embed, tower_input
from drama3_kernels.fused.fp8_moe.layer import moe
from drama3_kernels.fused.sampling import sample

__all__ = [
    "accumulate",
    "attention",
    "deltanet",
    "embed",
    "logits",
    "moe",
    "project",
    "sample",
    "tower_input",
    "tower_step",
]
