"""The parts of `sglang-drama3 verify`. Each prints its figures, and says whether they pass."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from drama3_kernels.launch import compile_only
from drama3_kernels.ops import Ops
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.decoder import StreamDecoder
from sglang_drama3.engine.core import Engine
from sglang_drama3.engine.plan import EngineOptions
from sglang_drama3.errors import KernelMismatchError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.loader import load_weights
from sglang_drama3.probes.dummy_step import DummyStep, stateless_model
from sglang_drama3.probes.forcing import Logits, forced_logits
from sglang_drama3.prompt.builder import PromptBuilder
from sglang_drama3.selfcheck.model import check_kernels
from sglang_drama3.takes import Rows
from sglang_drama3.tuning.model import served_shapes
from sglang_drama3.verify.codec import verify_codec
from sglang_drama3.verify.layers import Block, compare_blocks, notable
from sglang_drama3.verify.logits import Distance, distance, pinned_logits
from sglang_drama3.verify.takes import decoding, sample_takes

TEXTS = (
    "The last train left at nine, and nobody saw her board it.",
    "[sighs] Fine. Tell me everything, from the very beginning.",
    "How many of you have ever tried to whistle under water?",
    "<|speaker:1|> Put that down before it wakes the whole house!",
    "Mañana saldremos temprano, antes de que empiece a llover.",
    "Am Ende der Straße steht ein kleines, gelbes Haus.",
    "今天的天气真好，我们去公园散步吧。",
    "It costs 42 dollars, plus tax, until the 3rd of May.",
)
FRAMES = 32
# The median error may be this many times the rounded reference's, and never above the cap.
# Unrelated logits give about 1.4.
ROUNDING_FACTOR, ERROR_CAP = 2.0, 0.5
# A code is sampled from the 30 best, so nearly all must be among the reference's 60 best.
LIKELY_CODES, MIN_LIKELY_SHARE = 60, 0.9
_CONTEXT, _PROMPT_ROWS = 2048, 192


class Line(NamedTuple):
    text: str
    passed: bool | None = None  # None: reported, not judged


class _Run(NamedTuple):
    """All that the fast path makes of the prompts: the first one alone, then all together."""

    lone_take: Rows
    takes: Rows
    lone_logits: Logits  # both along `takes`
    logits: Logits


class Verification:
    def __init__(self, folder: Path, device: torch.device, ops: Ops) -> None:
        """`ops` are the operations on trial."""
        self._folder, self._device, self._ops = folder, device, ops
        self._legal_codes = CodecConfig.load(folder).residual_codebook_size
        builder = PromptBuilder.load(folder)
        self._prompts = [builder.build(text).rows for text in TEXTS]
        self._weights = load_weights(folder, ModelConfig.load(folder), device, _CONTEXT)

    def run(self) -> list[str]:
        """Returns the names of the parts that failed."""
        parts: dict[str, Callable[[], Iterator[Line]]] = {
            "kernels": self.kernels,
            "layers": self.layers,
            "logits": self.logits,
            "batching": self.batching,
            "concurrency": self.concurrency,
            "codec": self.codec,
        }
        return [name for name, part in parts.items() if not _report(name, part())]

    def kernels(self) -> Iterator[Line]:
        """The start-up check, for every step size of the largest default server."""
        model = stateless_model(self._ops, self._weights, self._legal_codes)
        shapes = served_shapes()
        with compile_only():
            for shape in shapes:
                DummyStep(model.abridged(), [1], shape=shape).step()
        for name, error in sorted(check_kernels(model, shapes).items()):
            yield Line(f"{name:<12} worst relative error {error:.2g}", True)

    def layers(self) -> Iterator[Line]:
        """Teacher forcing, judged block by block, so that depth amplifies no rounding."""
        runs = compare_blocks(
            self._ops, self._weights, self._prompts, self._idle.takes, self._legal_codes
        )
        yield Line(f"{len(runs[0])} blocks against float32: the worst of each kind, and any fault")
        yield Line(f"{'':<34}rows  median error  worst error    judged   limit")
        for path, blocks in zip(("alone", "batched"), runs, strict=True):
            yield from (_block_row(path, block) for block in notable(blocks))

    def logits(self) -> Iterator[Line]:
        """Teacher forcing along the engine's takes, through the whole depth of the model."""
        run = self._idle
        logits = pinned_logits(self._ops, self._weights, self._prompts, run.takes)
        yield Line(f"against float32 with the same routing, along {len(TEXTS)} takes")
        yield Line(f"{'':<30}median error   limit  worst error  KL, nats  same top-1")
        for head, legal in (("token", None), ("codes", self._legal_codes)):
            got, wanted, noisy = (getattr(each, head)[..., :legal] for each in logits)
            rounding = distance(noisy, wanted)
            limit = min(ROUNDING_FACTOR * rounding.median_error, ERROR_CAP)
            yield _row(f"{head}, reference with rounding", rounding)
            yield _row(f"{head}, fast path, alone", distance(got[:1], wanted[:1]), limit)
            yield _row(f"{head}, fast path, batched", distance(got[1:], wanted[1:]), limit)
            if rounding.median_error > ERROR_CAP:
                yield Line(
                    "rounding alone is over the limit: these weights amplify it too much for this "
                    "part to tell a fault from it"
                )

        # Teacher forcing bypasses the graphs and the sampler, which this ties to the reference.
        takes = torch.from_numpy(run.takes).to(self._device)
        ranked = logits.exact.codes[1:, ..., : self._legal_codes].argsort(descending=True)
        best = ranked[..., :LIKELY_CODES]
        likely = (best == takes[..., 2:, None]).any(-1)
        spoken = takes[..., 0] != self._weights.embeddings.vocabulary.eos
        share = float(likely[spoken].float().mean())
        yield Line(
            f"{share:.1%} of the codes that the engine sampled are among the reference's "
            f"{LIKELY_CODES} best (at least {MIN_LIKELY_SHARE:.0%})",
            share >= MIN_LIKELY_SHARE,
        )

    def batching(self) -> Iterator[Line]:
        """A step's size picks its kernels and so its rounding, which can flip a sample."""
        shared = []
        for seed, (prompt, batched) in enumerate(zip(self._prompts, self._idle.takes, strict=True)):
            (alone,) = sample_takes(self._engine, [prompt], [seed], FRAMES)
            shared.append(int((alone == batched).all(1).cumprod().sum()))
        yield Line(
            f"leading frames, of {FRAMES}, that a seed gives both alone and batched: {shared}"
        )

    def concurrency(self) -> Iterator[Line]:
        """The model and the codec share a device, and must share no memory."""
        idle, decoder = self._idle, StreamDecoder(self._folder, self._device, 1)
        codes = np.ascontiguousarray(idle.takes[:2, :, 1:].reshape(2 * FRAMES, -1).T)
        with decoding(decoder, codes) as same_audio:
            busy = self._run_fast_path()
        same_takes = all(map(np.array_equal, busy[:2], idle[:2]))
        same_logits = all(
            map(torch.equal, (*busy.lone_logits, *busy.logits), (*idle.lone_logits, *idle.logits))
        )
        yield Line("the engine's takes are the same with the codec running and idle", same_takes)
        yield Line("teacher-forced logits are the same, bit for bit", same_logits)
        yield Line(f"so are the codec's samples, in {len(same_audio)} calls", all(same_audio))

    def codec(self) -> Iterator[Line]:
        for finding in verify_codec(self._folder, self._device):
            text = f"{finding.name}: {finding.value:.3g}"
            if finding.minimum is None:
                yield Line(text)
            else:
                yield Line(f"{text} (at least {finding.minimum:g})", finding.passed)

    @cached_property
    def _engine(self) -> Engine:
        options = EngineOptions(
            max_running=len(TEXTS),
            max_prompt_rows=_PROMPT_ROWS,
            context=_CONTEXT,
            kv_rows=_CONTEXT,
            snapshots=0,
            reserved_bytes=0,
        )
        return Engine(self._folder, self._device, options, self._legal_codes, self._weights)

    @cached_property
    def _idle(self) -> _Run:
        return self._run_fast_path()

    def _run_fast_path(self) -> _Run:
        prompts = self._prompts
        takes = sample_takes(self._engine, prompts, range(len(prompts)), FRAMES)
        return _Run(
            sample_takes(self._engine, prompts[:1], [0], FRAMES),
            takes,
            forced_logits(self._ops, self._weights, prompts[:1], takes[:1]),
            forced_logits(self._ops, self._weights, prompts, takes),
        )


def _block_row(path: str, block: Block) -> Line:
    rows = block.rows
    text = f"{f'{block.name}, {path}':<32}{len(rows):6}"
    if not rows:
        return Line(f"{text}  not judged: the routing of every row is a near tie")
    text += f"{statistics.median(rows):14.4f}{max(rows):13.4f}{block.error:10.4f}{block.limit:8.3f}"
    return Line(text, block.error <= block.limit)


def _row(name: str, found: Distance, limit: float | None = None) -> Line:
    text = (
        f"{name:<30}{found.median_error:12.4f}{'' if limit is None else f'{limit:.4f}':>8}"
        f"{found.worst_error:13.4f}{found.divergence:10.4f}{found.top1:12.1%}"
    )
    if limit is None:
        return Line(text)
    return Line(text, found.median_error <= limit and math.isfinite(found.worst_error))


def _report(name: str, lines: Iterator[Line]) -> bool:
    print(f"\n{name}", flush=True)
    started, passed = time.monotonic(), True
    try:
        for line in lines:
            mark = {True: "ok", False: "FAILED", None: ""}[line.passed]
            print(f"  {mark:<7}{line.text}", flush=True)
            passed &= line.passed is not False
    except KernelMismatchError as error:
        print(f"  FAILED {error}")
        passed = False
    print(f"{'':<9}({time.monotonic() - started:.1f} s)", flush=True)
    return passed
