"""Every operation in plain float32 torch: the specification, the test oracle and the CPU path."""

from drama3_kernels.reference.attention import attention
from drama3_kernels.reference.deltanet import deltanet
from drama3_kernels.reference.dense import accumulate, logits, project, tower_step
from drama3_kernels.reference.embedding import embed, tower_input
from drama3_kernels.reference.moe import moe
from drama3_kernels.reference.sampling import sample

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
