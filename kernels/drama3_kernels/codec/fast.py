"""The codec's operations in Triton. `reference` defines their results."""

from drama3_kernels.codec.attention import attend
from drama3_kernels.codec.clip_attention import attend_clips
from drama3_kernels.codec.convnext import depthwise
from drama3_kernels.codec.convolution import conv, residual_unit
from drama3_kernels.codec.embedding import embed
from drama3_kernels.codec.normalization import norm
from drama3_kernels.codec.quantizer import quantize

__all__ = [
    "attend",
    "attend_clips",
    "conv",
    "depthwise",
    "embed",
    "norm",
    "quantize",
    "residual_unit",
]
