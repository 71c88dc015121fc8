"""Random codec weights whose output is centred, as loud as speech and dependent on the codes."""

import math
import re
from collections.abc import Mapping

import torch

from sglang_drama3.synthetic.noise import Noise

_RESIDUAL_BRANCH = re.compile(r"\.block\.3\.conv\.parametrizations")
_DECODER_UPSAMPLE = re.compile(r"decoder\.model\.\d+\.block\.1\.conv\.")
_OUTPUT_GAIN = 0.1


def random_codec(shapes: Mapping[str, tuple[int, ...]], noise: Noise) -> dict[str, torch.Tensor]:
    tensors = {name: _random(name, shape, noise).cpu() for name, shape in shapes.items()}
    filters = "conv.parametrizations.weight.original1"
    for name, direction in tensors.items():
        if not name.endswith(filters):
            continue
        length = tensors[name.removesuffix("1") + "0"]
        if _DECODER_UPSAMPLE.match(name):
            # A transposed convolution is normalised per input channel, and two taps meet a sample.
            inputs, outputs, taps = direction.shape
            length *= 0.7 * math.sqrt(outputs * taps / (2 * inputs))
        elif _RESIDUAL_BRANCH.search(name):
            length *= 0.3
        elif name.startswith("decoder.") and len(direction) == 1:
            # Snake adds an offset, which the last filter must not pass.
            direction -= direction.mean(-1, keepdim=True)
            length *= _OUTPUT_GAIN
    return tensors


def _random(name: str, shape: tuple[int, ...], noise: Noise) -> torch.Tensor:
    if name.endswith("bias"):
        return noise.normal(name, shape, 0.002)
    if name.endswith("gamma"):
        return noise.normal(name, shape, 0.02, mean=0.2)
    if name.endswith(("alpha", "norm.weight", "original0", "weight_g")):
        return noise.normal(name, shape, 0.05, mean=1.0)
    if name.endswith("codebook.weight"):
        return noise.normal(name, shape)
    transposed = re.match(r"quantizer\.upsample\.\d+\.0\.", name)
    fan_in = shape[0] if transposed else math.prod(shape[1:])
    return noise.normal(name, shape, fan_in**-0.5)
