"""Times one model step at full size: by part, with the experts it touches and the bandwidth used.

python -m benchmarks.step [--model-path FOLDER] [--steps 1 8 64 60+704]
"""

import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from benchmarks.opening import argument_parser, open_gpu
from drama3_kernels import fused
from drama3_kernels.fused import tiles
from drama3_kernels.launch import compile_only
from drama3_kernels.operands import DeltaNetState
from drama3_kernels.reference.dense import normalize, total
from drama3_kernels.reference.moe import router_logits
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.forward import Model
from sglang_drama3.model.loader import load_weights
from sglang_drama3.probes.dummy_step import DummyStep, stateless_model
from sglang_drama3.probes.spy import watched
from sglang_drama3.probes.timing import Timer
from sglang_drama3.synthetic import write_checkpoint

_CONTEXT, _REPLAYS, _TRACED_REPLAYS = 2048, 15, 4
# Each part, and how the names of its kernels start.
_PARTS = {
    "dense": ("_matmul", "_matvec", "_activate"),
    "experts": ("experts_", "row_"),
    "routing": ("route",),
    "norms": ("_norm", "norm_", "_embed", "_tower_input"),
    "DeltaNet": ("deltanet", "convolve", "solve", "scan", "gate_"),
    "attention": ("attend", "merge", "prepare"),
    "sampling": ("_sample",),
}


class Launch(NamedTuple):
    kernel: str
    seconds: float  # from the previous kernel's end to this one's, since kernels overlap

    @property
    def part(self) -> str:
        """Kernels that are not ours are cuBLAS's."""
        ours = (part for part, starts in _PARTS.items() if self.kernel.startswith(starts))
        return next(ours, "dense")


def load_model(folder: Path) -> Model:
    weights = load_weights(folder, ModelConfig.load(folder), torch.device("cuda"), _CONTEXT)
    return stateless_model(fused, weights, CodecConfig.load(folder).residual_codebook_size)


def read_bandwidth() -> float:
    """Bytes a second of the plainest read there is: summing a large tensor."""
    data = torch.zeros(1 << 29, device="cuda")
    out = data.new_empty(())

    def run() -> None:
        torch.sum(data, 0, out=out)

    return data.nbytes / Timer().seconds(run, _REPLAYS)


def distinct_experts(dummy: DummyStep) -> float:
    """The mean over layers."""
    counts, live = [], dummy.batch.slots > 0

    def count(name: str, args: tuple[Any, ...], result: Any) -> None:
        if name == "moe":
            stream, norm, weights, _ = args
            logits = router_logits(normalize(total(stream), norm), weights)[live]
            counts.append(len(logits.topk(weights.top_k).indices.unique()))

    replace(dummy.model, ops=watched(fused, count)).step(dummy.batch)
    return mean(counts)


def least_bytes(dummy: DummyStep, experts: float) -> float:
    """The weights that the step uses, and each sequence's states, keys and values, all once."""
    model, plan = dummy.model, dummy.plan
    weights = model.weights
    dense = [weights.token_head, *(w for m in weights.mixers for w in (m.into, m.out))]
    for layer in weights.tower:
        dense += [layer.entry, layer.ffn_up, layer.ffn_down]
        dense += [] if layer.head is None else [layer.head[: model.legal_codes]]
    size: float = sum(weight.nbytes for weight in dense)
    for moe in (layer.moe for layer in weights.backbone):
        size += moe.front.nbytes + moe.shared_down.nbytes
        size += experts * (moe.up[0].nbytes + moe.down[0].nbytes)
    states = len(plan.decode_slots) + len(plan.prefills)
    rows = int(plan.decode_positions.sum()) + sum(prefill.end for prefill in plan.prefills)
    for memory in model.memories:
        if isinstance(memory, DeltaNetState):
            size += states * (memory.memory[0].nbytes + memory.history[0].nbytes)
        else:
            size += rows * memory[0].nbytes
    return size


def trace(graph: torch.cuda.CUDAGraph) -> list[Launch]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_TRACED_REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    first = max(index for index, event in enumerate(events) if event.name == "_embed")
    return [
        Launch(event.name, (event.time_range.end - previous.time_range.end) / 1e6)
        for previous, event in pairwise(events[first - 1 :])
    ]


def report(model: Model, steps: list[tuple[int, int]], by_kernel: bool) -> None:
    dummies = [partial(DummyStep.typical, model, *step) for step in steps]
    with compile_only():
        for step in steps:
            DummyStep.typical(model.abridged(), *step).step()
    limit, timer = read_bandwidth(), Timer()
    print(f"The card reads {limit / 1e12:.2f} TB/s. Times in ms.\n")
    columns = [
        "Decode rows",
        "Prompt rows",
        "Step",
        *_PARTS,
        "Kernels",
        "Experts",
        "GB",
        "Of limit",
    ]
    print(f"| {' | '.join(columns)} |\n|{'--:|' * len(columns)}")
    for step, make in zip(steps, dummies, strict=True):
        dummy = make()
        seconds = timer.seconds(dummy.repeat, _REPLAYS)
        assert timer.graph is not None
        launches, experts = trace(timer.graph), distinct_experts(dummy)
        size = least_bytes(dummy, experts)
        parts = [sum(each.seconds for each in launches if each.part == part) for part in _PARTS]
        cells = [*step, *(f"{1000 * each:.2f}" for each in (seconds, *parts)), len(launches)]
        cells += [f"{experts:.0f}", f"{size / 1e9:.1f}", f"{size / limit / seconds:.0%}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if by_kernel:
            _print_kernels(launches)


def _print_kernels(launches: list[Launch]) -> None:
    for kernel, count in Counter(launch.kernel for launch in launches).items():
        each = mean(launch.seconds for launch in launches if launch.kernel == kernel)
        print(f"    {kernel[:40]:40} {count:3} x {each * 1e6:6.1f} us")


def _step(text: str) -> tuple[int, int]:
    decodes, _, prompt_rows = text.partition("+")
    return int(decodes), int(prompt_rows or 0)


def main() -> None:
    parser = argument_parser("step", __doc__)
    parser.add_argument("--model-path", type=Path, help="default: new synthetic weights, 42 GB")
    parser.add_argument(
        "--steps",
        type=_step,
        nargs="+",
        default=[*((n, 0) for n in (1, 8, 16, 32, 64, 128)), (0, 176), (60, 704)],
        metavar="DECODES[+PROMPT_ROWS]",
    )
    parser.add_argument("--by-kernel", action="store_true", help="also list each kernel's time")
    arguments = parser.parse_args()
    open_gpu(parser)
    print(f"Tiles: {tiles.load()}")
    with tempfile.TemporaryDirectory(prefix="drama3-step-") as scratch:
        model = load_model(arguments.model_path or write_checkpoint(Path(scratch), "full"))
    report(model, arguments.steps, arguments.by_kernel)


if __name__ == "__main__":
    main()
