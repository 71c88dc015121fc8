"""Times our mixture of experts beside SGLang's Triton fused MoE, at full size on random weights.

    python -m benchmarks.moe [--rows 1 64 2048]

`ours` and `SGLang` are whole blocks: residual sum, norm, router, routed experts and shared expert.
SGLang's is made of the kernels that its Qwen3.5 model calls, with the shared expert on a second
stream and the block-FP8 tuning file that it picks for the card. `routed only` is its
`fused_experts` alone, given the routing. Each time is that of a CUDA graph over layers with
weights of their own, so that none stay in the L2 cache. Routing is close to uniform.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.opening import argument_parser, open_gpu
from drama3_kernels import fused
from drama3_kernels.batch import Batch
from drama3_kernels.fused import tiles
from drama3_kernels.launch import compile_only
from drama3_kernels.operands import FP8_BLOCK, MoeWeights, Norm, Stream
from drama3_kernels.reference.dense import normalize, total
from drama3_kernels.reference.moe import router_logits
from sglang_drama3.engine.shapes import Shape
from sglang_drama3.engine.tables import table_layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.loader import laid_out
from sglang_drama3.probes.timing import Timer
from sglang_drama3.synthetic.sizes import SIZES, model_config

_LAYERS, _REPLAYS = 12, 15
_FP8_STD, _FP8_MAX = 100.0, 448.0
_MAX_DIFFERENCE = 0.1  # each side's FP8 inputs move the routed experts' sum by about 0.05


class Result(NamedTuple):
    experts: float  # distinct ones that a layer's rows choose
    ours: float  # seconds a layer
    theirs: float
    routed_only: float
    difference: float  # the median row's relative difference between the two blocks' outputs


def random_layer(config: ModelConfig, device: torch.device) -> MoeWeights:
    moe, width = config.moe, config.width

    def dense(outputs: int, inputs: int) -> Tensor:
        return (torch.randn(outputs, inputs, device=device) * inputs**-0.5).bfloat16()

    def experts(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        values = torch.randn(moe.experts, outputs, inputs, device=device).mul_(_FP8_STD)
        scales = torch.rand(moe.experts, outputs // FP8_BLOCK, inputs // FP8_BLOCK, device=device)
        return (
            values.clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn),
            (0.5 + scales) / (_FP8_STD * inputs**0.5),
        )

    front = dense(-(-(2 * moe.shared_width + moe.experts + 1) // 16) * 16, width)
    up, down = experts(2 * moe.width, width), experts(width, moe.width)
    return MoeWeights(moe.top_k, front, dense(width, moe.shared_width), *up, *down)


def live_batch(rows: int, device: torch.device) -> Batch:
    layout = table_layout(Shape(rows, rows), codebooks=1)
    ones = torch.ones(layout.words, dtype=torch.int32, device=device)
    return layout.batch(ones, ones[None])


def our_blocks(x: Tensor, norm: Norm, layers: list[MoeWeights], batch: Batch) -> list[Stream]:
    """The stream before each layer and after the last. A block sums the parts of the one before."""
    streams = [Stream(x)]
    for layer in layers:
        streams.append(fused.moe(streams[-1], norm, layer, batch))
    return streams


def gate_first(layer: MoeWeights) -> MoeWeights:
    """SGLang wants each expert's gate rows before its up rows."""

    def swap(rows: Tensor) -> Tensor:
        up, gate = rows.view(torch.uint8).chunk(2, 1)
        return torch.cat([gate, up], 1).view(rows.dtype)

    return replace(layer, up=swap(layer.up), up_scale=swap(layer.up_scale))


class SglangMoe:
    """Takes layers from `gate_first`."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        from sglang.srt import runtime_context
        from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
        from sglang.srt.server_args import ServerArgs

        settings = ServerArgs(model_path="dummy", device=device.type)
        ranks = runtime_context.SpawnRanks(world_rank=0)
        runtime_context.publish(settings, role="scheduler", ranks=ranks)
        runtime_context.get_parallel().override_permanently(tp_group=None)  # one card, no group
        experts = config.moe.experts
        self._settings = MoeRunnerConfig(experts, num_local_experts=experts, inplace=False)
        self._gain = torch.zeros(config.width, dtype=torch.bfloat16, device=device)  # zero-centred
        self._eps, self._second_stream = config.eps, torch.cuda.Stream()

    def routed(self, x: Tensor, layer: MoeWeights, routing: Any) -> Tensor:
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts

        return fused_experts(
            x,
            layer.up,
            layer.down,
            (*routing, None),
            self._settings,
            use_fp8_w8a8=True,
            w1_scale=layer.up_scale,
            w2_scale=layer.down_scale,
            block_shape=[FP8_BLOCK, FP8_BLOCK],
        )

    def blocks(self, parts: Tensor, layers: list[MoeWeights]) -> Tensor:
        """`parts` [2, rows, width] sum to the stream. Returns what the last layer adds to it."""
        from sgl_kernel import gemma_fused_add_rmsnorm
        from sglang.kernels.ops.activation.activation import silu_and_mul
        from sglang.kernels.ops.elementwise.elementwise import fused_gate_sigmoid_mul_add
        from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

        x, residual = parts.clone()
        main, second = torch.cuda.current_stream(), self._second_stream
        for layer in layers:
            first, experts = 2 * layer.shared_down.shape[1], len(layer.up)
            gemma_fused_add_rmsnorm(x, residual, self._gain, self._eps)
            second.wait_stream(main)
            shared = F.linear(silu_and_mul(F.linear(x, layer.front[:first])), layer.shared_down)
            with torch.cuda.stream(second):
                scores = F.linear(x, layer.front[first : first + experts])
                routing = moe_fused_gate(
                    scores, None, layer.top_k, scoring_func="softmax", renormalize=True
                )
                out = self.routed(x, layer, routing)
            main.wait_stream(second)
            fused_gate_sigmoid_mul_add(x, layer.front[first + experts], shared, out)
            x = out
        return x


def measure(
    x: Tensor, norm: Norm, layers: list[MoeWeights], sglang: SglangMoe, timer: Timer
) -> Result:
    def seconds(run: Callable[[], Any]) -> float:
        run()  # compiles
        return timer.seconds(run, _REPLAYS) / len(layers)

    served = [replace(layer, up=laid_out(layer.up)) for layer in layers]
    ours = partial(our_blocks, x, norm, served, live_batch(len(x), x.device))
    streams, swapped, calls, touched = ours(), list(map(gate_first, layers)), [], 0
    for stream, layer in zip(streams, swapped, strict=False):
        inputs = normalize(total(stream), norm)
        best, chosen = router_logits(inputs, layer).topk(layer.top_k)
        calls.append((inputs.bfloat16(), layer, (best.softmax(1), chosen.int())))
        touched += len(chosen.unique())

    parts = torch.stack([torch.zeros_like(x), x]).bfloat16()
    added = total(streams[1]) - x
    differences = (sglang.blocks(parts, swapped[:1]) - added).norm(dim=1) / added.norm(dim=1)
    return Result(
        touched / len(layers),
        seconds(ours),
        seconds(partial(sglang.blocks, parts, swapped)),
        seconds(lambda: [sglang.routed(*call) for call in calls]),
        float(differences.median()),
    )


def main() -> None:
    parser = argument_parser("moe", __doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2**n for n in range(12)])
    arguments = parser.parse_args()
    if min(arguments.rows) < 1:
        parser.error("--rows must be positive")
    open_gpu(parser)

    config, device = ModelConfig.parse(model_config(SIZES["full"])), torch.device("cuda")
    print(f"Kernel tiles: {tiles.load()}")
    layers = [random_layer(config, device) for _ in range(_LAYERS)]
    norm = Norm(torch.ones(config.width, device=device), config.eps)
    inputs = [
        torch.randn(n, config.width, device=device).bfloat16().float() for n in arguments.rows
    ]
    served = [replace(layer, up=laid_out(layer.up)) for layer in layers[:2]]
    with compile_only():
        for x in inputs:
            our_blocks(x, norm, served, live_batch(len(x), device))

    sglang, timer, layer = SglangMoe(config, device), Timer(), layers[0]
    dense_bytes = layer.front.nbytes + layer.shared_down.nbytes
    expert_bytes = layer.up[0].nbytes + layer.down[0].nbytes
    print("| Rows | Experts | Ours, us | SGLang, us | Routed only, us | Speed-up | Ours, TB/s |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for x in inputs:
        experts, ours, theirs, routed_only, difference = measure(x, norm, layers, sglang, timer)
        print(
            f"| {len(x)} | {experts:.0f} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} "
            f"| {routed_only * 1e6:.1f} | {theirs / ours:.2f} "
            f"| {(dense_bytes + experts * expert_bytes) / ours / 1e12:.2f} |",
            flush=True,
        )
        if not difference <= _MAX_DIFFERENCE:
            print(f"The blocks' outputs differ by {difference:.2f} at {len(x)} rows.")


if __name__ == "__main__":
    main()
