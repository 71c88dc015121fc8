"""Times our DeltaNet prompt pass beside flash-linear-attention's (FLA), at full size.

    python -m benchmarks.deltanet [--prompts 1x176 4x176 1x1024]

Both sides go from the input projection to the gated norm's output: convolution, delta rule, norm
and final state. `rule only` is FLA's `chunk_gated_delta_rule` alone. FLA is autotuned and gets its
best case: prompts of one length, inputs in its own layout, and no pool of states to write to.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from triton.runtime import Autotuner
from triton.testing import do_bench

from benchmarks.opening import argument_parser, open_gpu
from drama3_kernels import fused
from drama3_kernels.fused import tiles
from drama3_kernels.launch import compile_only
from drama3_kernels.operands import DeltaNetState, DeltaNetWeights, Norm, Vocabulary
from sglang_drama3.engine.plan import Capacity, Prefill, StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import exact_shape
from sglang_drama3.engine.tables import table_layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.weights import Weights
from sglang_drama3.probes.timing import Timer
from sglang_drama3.synthetic.sizes import SIZES, model_config
from sglang_drama3.takes import Sampling

_CALLS, _REPLAYS = 10, 15
_BRIEF_BENCH = partial(do_bench, warmup=3, rep=15)  # ms: about 100 timings of a configuration


def random_layer(config: ModelConfig, device: torch.device) -> DeltaNetWeights:
    net = config.deltanet
    return DeltaNetWeights(
        *(net.key_heads, net.value_heads, net.key_dim, net.value_dim),
        conv=0.5 * torch.randn(net.conv_width, net.conv_channels, device=device),
        decay_rate=torch.linspace(1, -5, net.value_heads, device=device).exp(),
        dt_bias=torch.zeros(net.value_heads, device=device),
        norm=Norm(torch.ones(net.value_dim, device=device), config.eps),
    )


def projection_sizes(net: DeltaNetWeights) -> list[int]:
    """Of q, k, v, z, a and b."""
    keys, values = net.key_heads * net.key_dim, net.value_heads * net.value_dim
    return [keys, keys, values, values, net.value_heads, net.value_heads]


def our_pass(u: Tensor, net: DeltaNetWeights) -> Callable[[], Tensor]:
    """`u` is [prompts, rows, projection]."""
    count, length, _ = u.shape
    rows = np.zeros((length, 2), np.int32)
    prefill = partial(Prefill, rows=rows, start=0, end=length, pages=rows[:, 0])
    plan = StepPlan(prefills=tuple(prefill(1 + i, sampling=Sampling()) for i in range(count)))
    one_layer = cast(Weights, SimpleNamespace(token_head=u, mixers=[SimpleNamespace(core=net)]))
    pools = Pools.allocate(one_layer, Capacity(count, 0, 0, length, 0, 0))
    layout = table_layout(exact_shape(plan), codebooks=1)
    words = np.empty(layout.words, np.int32)
    layout.fill(words, plan, Vocabulary(0, 1, 1), first_snapshot=0)
    batch = layout.batch(torch.from_numpy(words).to(u.device), pools.slot_table)
    state = cast(DeltaNetState, pools.memories[0])
    return partial(fused.deltanet, u.flatten(0, 1), net, state, batch)


def fla_passes(
    u: Tensor, net: DeltaNetWeights
) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """The whole pass, and the delta rule alone."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    sizes, log_rate = projection_sizes(net), net.decay_rate.log()
    *qkv, z, a, b = (part.contiguous() for part in u.split(sizes, 2))
    taps = [part.T.contiguous() for part in net.conv.split(sizes[:3], 1)]

    def rule(*inputs: Tensor) -> Tensor:
        q, k, v = (x.unflatten(2, (-1, net.key_dim)) for x in inputs)
        out, _ = chunk_gated_delta_rule(
            q, k, v, a, b, output_final_state=True, use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True, use_gate_in_kernel=True, A_log=log_rate,
            dt_bias=net.dt_bias,
        )  # fmt: skip
        return out

    def whole() -> Tensor:
        mixed = [causal_conv1d(x, w, activation="silu")[0] for x, w in zip(qkv, taps, strict=True)]
        out = rule(*mixed)
        return rms_norm_gated(out, z.view_as(out), net.norm.gain, None, eps=net.norm.eps)

    return whole, partial(rule, *qkv)


def compile_side_by_side(passes: list[Callable[[], Tensor]]) -> None:
    """Triton's autotuner would compile FLA's 130 or so configurations one after another."""

    def compile_configs(tuner: Any, *args: Any, **options: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in tuner.prune_configs(options):
            tuner.fn.run(*args, **options | config.all_kwargs() | {"warmup": True})

    with mock.patch.object(Autotuner, "run", compile_configs), compile_only():
        for run in passes:
            run()


def _prompts(text: str) -> tuple[int, int]:
    count, rows = map(int, text.split("x"))
    if count < 1 or rows < 2:
        raise ValueError(text)
    return count, rows


@torch.no_grad()
def main() -> None:
    parser = argument_parser("deltanet", __doc__)
    default = [(1, 176), (4, 176), (1, 1024)]
    parser.add_argument("--prompts", type=_prompts, nargs="+", default=default, metavar="NxROWS")
    arguments = parser.parse_args()
    open_gpu(parser)

    config, device = ModelConfig.parse(model_config(SIZES["full"])), torch.device("cuda")
    print(f"Kernel tiles: {tiles.load()}")
    net, timer, cases = random_layer(config, device), Timer(), []
    for size in arguments.prompts:
        u = torch.randn(*size, sum(projection_sizes(net)), device=device).bfloat16()
        cases.append([our_pass(u, net), *fla_passes(u, net)])
    compile_side_by_side([run for passes in cases for run in passes])
    with mock.patch.object(Autotuner, "do_bench", staticmethod(_BRIEF_BENCH)):
        for _, whole_pass, _ in cases:
            whole_pass()

    def microseconds(run: Callable[[], Tensor]) -> float:
        def calls() -> None:
            for _ in range(_CALLS):
                run()

        run()
        return timer.seconds(calls, _REPLAYS) / _CALLS * 1e6

    print("| Prompts | Ours, us | FLA, us | Rule only, us | Speed-up | Relative difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for (count, rows), passes in zip(arguments.prompts, cases, strict=True):
        mine, theirs = (run().float().flatten() for run in passes[:2])
        ours, whole, rule = map(microseconds, passes)
        print(
            f"| {count} x {rows} rows | {ours:.1f} | {whole:.1f} | {rule:.1f} | {whole / ours:.2f} "
            f"| {(mine - theirs).norm() / theirs.norm():.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
