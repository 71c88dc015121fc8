"""Weights as the operations take them. Matrices have the signal's dtype; vectors are float32."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

PCM_SCALE = 32767.0


@dataclass(frozen=True, slots=True, eq=False)
class Codebooks:
    vectors: Tensor  # [all codes, width], one codebook after another
    bounds: Tensor  # int32 [codebooks + 1]: where each starts
    frequencies: Tensor  # [head_dim / 2]: rope's radians a frame


@dataclass(frozen=True, slots=True, eq=False)
class Conv:
    """A causal convolution, or with one tap a linear layer, and the pointwise work around it.

    y = activation(W rms_norm(x) + bias) * scale + residual, where every part is optional.
    "swiglu" pairs adjacent outputs (gate, value); "pcm" is tanh, rounded to int16.
    """

    name: str
    weight: Tensor  # [outputs, taps * channels], the oldest tap first
    bias: Tensor | None = None
    taps: int = 1
    dilation: int = 1
    norm_eps: float | None = None  # only with one tap; the norm's scale is folded into W
    activation: Literal["none", "gelu", "swiglu", "pcm"] = "none"
    scale: Tensor | None = None
    snake: Tensor | None = None  # [2, outputs]: alpha and its inverse, for the next layer's input
    keep_plain: bool = True  # False when only snake(y) is read
    tile_frames: int | None = None  # if set, every call takes the tiles of a call of this size

    @property
    def channels(self) -> int:
        return self.weight.shape[1] // self.taps

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True, slots=True, eq=False)
class Depthwise:
    """A causal depthwise convolution, then LayerNorm."""

    name: str
    weight: Tensor  # float32 [taps, channels]
    bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    norm_eps: float

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def reach(self) -> int:
        return self.weight.shape[0] - 1


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    name: str
    frequencies: Tensor  # [head_dim / 2]: rope's radians a step
    window: int


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """RMSNorm, then Snake if it has one. Without Snake the result is float32."""

    name: str
    weight: Tensor
    eps: float
    snake: Tensor | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Quantizer:
    """All float32, since near-ties decide the codes."""

    name: str
    projections: Tensor  # [codebooks, codebook_dim, width]
    biases: Tensor  # [codebooks, codebook_dim]
    directions: Tensor  # [codebook_dim, all codes], each code of unit length
    vectors: Tensor  # [all codes, width]: what a code takes from the latent
    bounds: Tensor  # int32 [codebooks + 1]: where each codebook starts


class Signal(NamedTuple):
    """A layer's y and snake(y). The one that nothing reads is empty."""

    plain: Tensor
    snaked: Tensor


class Ops(Protocol):
    """What `reference` and `fast` both provide; `reference` defines the results."""

    def embed(self, books: Codebooks, table: Tensor) -> tuple[Tensor, Tensor]: ...

    def attend(self, qkv: Tensor, rotation: Tensor, table: Tensor, cache: Tensor) -> Tensor: ...

    def attend_clips(
        self, layer: Attention, qkv: Tensor, table: Tensor, cache: Tensor
    ) -> Tensor: ...

    def norm(self, layer: Norm, x: Tensor, table: Tensor) -> Tensor: ...

    def quantize(self, layer: Quantizer, latent: Tensor, table: Tensor) -> Tensor: ...

    def depthwise(self, layer: Depthwise, x: Tensor, table: Tensor, history: Tensor) -> Tensor: ...

    def conv(
        self,
        layer: Conv,
        x: Tensor,
        table: Tensor,
        history: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Signal: ...

    def residual_unit(
        self, wide: Conv, pointwise: Conv, x: Signal, table: Tensor, history: Tensor
    ) -> Signal: ...
