"""The engine: weights, pools, and a way to run step plans on them."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import torch

from drama3_kernels import reference
from sglang_drama3.engine.pending import PendingStep
from sglang_drama3.engine.plan import EngineOptions, StepPlan
from sglang_drama3.engine.pools import Pools
from sglang_drama3.engine.shapes import graph_shapes
from sglang_drama3.engine.uploads import Uploader
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.model.forward import Model
from sglang_drama3.model.loader import load_weights
from sglang_drama3.model.weights import Weights

logger = logging.getLogger(__name__)


class Engine:
    """On a GPU it replays graphs of the fused kernels; on a CPU it runs their references."""

    model: Model
    launch: Callable[[StepPlan], PendingStep]

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        options: EngineOptions,
        legal_codes: int,
        weights: Weights | None = None,
    ) -> None:
        """`legal_codes` is the size of the codec's residual codebooks."""
        self.config = ModelConfig.load(folder)
        self.weights = weights or load_weights(folder, self.config, device, options.context)
        started = time.monotonic()
        pools = Pools.fit(self.weights, options)
        self.capacity = pools.capacity
        self.shapes = graph_shapes(self.capacity, options.max_graph_batch)
        if device.type == "cuda":
            with torch.cuda.device(device):
                self.launch = self._start_gpu(pools, legal_codes)
        else:
            self.launch = self._start_cpu(pools, legal_codes)
        elapsed = time.monotonic() - started
        logger.info("Engine ready on %s in %.1f s: %s", device, elapsed, self.capacity)

    def _start_cpu(self, pools: Pools, legal_codes: int) -> Callable[[StepPlan], PendingStep]:
        self.model = Model(reference, self.weights, pools.memories, legal_codes)
        uploader = Uploader(pools, self.weights.embeddings)

        @torch.inference_mode()
        def launch(plan: StepPlan) -> PendingStep:
            batch = uploader.batch(plan)
            self.model.step(batch)
            return PendingStep(batch.sampled[batch.logit_rows >= 0].numpy())

        return launch

    def _start_gpu(self, pools: Pools, legal_codes: int) -> Callable[[StepPlan], PendingStep]:
        # Imported here so that the CPU path needs no Triton.
        from drama3_kernels import fused
        from drama3_kernels.fused import tiles
        from sglang_drama3.engine.graphs import GraphRunner

        logger.info("Kernel tiles: %s", tiles.load())
        self.model = Model(fused, self.weights, pools.memories, legal_codes)
        runner = GraphRunner(self.model, pools, self.shapes)
        runner.capture()
        return runner.launch
