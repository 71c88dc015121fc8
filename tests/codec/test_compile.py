"""The full-size codec's kernels, compiled for cards that are not here."""

import re
from contextlib import contextmanager

import pytest
import torch

from drama3_kernels.codec import fast, tiles
from drama3_kernels.codec.resampling import resample
from drama3_kernels.launch import compile_only
from sglang_drama3.clips.recording import TAPS
from sglang_drama3.codec.checkpoint import CodecWeights
from sglang_drama3.codec.clip_calls import MAX_CLIPS, MAX_FRAMES
from sglang_drama3.codec.clip_sources import PLAN_FIELDS
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.codec.encoder_network import EncoderNetwork
from sglang_drama3.codec.graphs import BUCKETS
from sglang_drama3.codec.layout import tensor_shapes
from sglang_drama3.codec.network import DecoderNetwork
from sglang_drama3.tuning.codec import compile_tiles, list_jobs
from tests.codec.helpers import tiles_for
from tests.kernels.compiling import SHARED_MEMORY, resources

pytestmark = pytest.mark.slow
META = torch.device("meta")
EXTREMES = BUCKETS[0], BUCKETS[-1]  # for the large cards; the exhaustive tests take every size


@contextmanager
def compiling(capability):
    """Yields a list, which holds each distinct kernel afterwards."""
    result = []
    with tiles_for(capability) as kernels:
        yield result
    finished = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels]
    result += {kernel.hash: kernel for kernel in finished}.values()


def compile_served(capability, buckets=BUCKETS):
    config = CodecConfig()
    tensors = {name: torch.empty(size, device=META) for name, size in tensor_shapes(config).items()}
    weights = CodecWeights(config, tensors, META)
    decoder, encoder = (kind(weights, torch.float16) for kind in (DecoderNetwork, EncoderNetwork))
    state = decoder.new_state(1)
    with compiling(capability) as kernels, compile_only():
        for frames in buckets:
            table = torch.empty(frames, decoder.table_width, dtype=torch.int32, device=META)
            decoder.synthesize(fast, state, table, decoder.transform(fast, state, table))
        filters, plan = torch.empty(1, TAPS, device=META), table.new_empty(frames, PLAN_FIELDS)
        samples = resample(filters[0], filters, plan, config.samples_per_frame, torch.float16)
        latent = encoder.latent(fast, encoder.new_state(MAX_CLIPS, MAX_FRAMES), table, samples)
        fast.quantize(encoder.quantizer, latent, table)
    assert len({kernel.name for kernel in kernels}) == 10
    return kernels


def constants(kernel):
    names = kernel.src.fn.arg_names
    return {names[path[0]]: value for path, value in kernel.src.constants.items()}


@pytest.fixture(scope="module")
def hopper():
    return compile_served(90, EXTREMES)


def assert_fit(kernels, capability, instruction):
    faults = []
    for kernel in kernels:
        used, sizes, ptx = resources(kernel), constants(kernel), kernel.asm["ptx"]
        assert f".target sm_{capability}a" in ptx
        assert "griddepcontrol.wait" in ptx
        checks = {
            f"no {instruction}": sizes.get("BLOCK_M", 0) >= 64 and instruction not in ptx,
            "single-value loads": "ld.global.b16" in ptx,
            # Without a warp group's matrix instruction, attention keeps 56 bytes on the stack.
            "spills": used.spilled > (64 if capability == 120 else 0),
            "too much shared memory": used.shared > SHARED_MEMORY[capability],
        }
        faults += [f"{fault}: {kernel.name} {sizes} {used}" for fault in checks if checks[fault]]
    assert not faults, "\n".join(faults)


def test_kernels_fit_hopper(hopper):
    assert_fit(hopper, 90, "wgmma")


@pytest.mark.parametrize(
    ("capability", "instruction", "buckets"),
    [
        (103, "tcgen05.mma", EXTREMES),
        (120, "mma.sync", BUCKETS),
        pytest.param(90, "wgmma", BUCKETS, marks=pytest.mark.exhaustive),
        pytest.param(103, "tcgen05.mma", BUCKETS, marks=pytest.mark.exhaustive),
    ],
)
def test_kernels_fit(capability, instruction, buckets):
    assert_fit(compile_served(capability, buckets), capability, instruction)


@pytest.mark.exhaustive
def test_every_candidate_tile_compiles_for_blackwell():
    """Each once, in the first product that `tune` tries it for."""
    with compiling(103) as kernels:
        tried = {}
        for job in list_jobs(CodecConfig()):
            for tile in tiles.candidates(job.problem):
                unit = job.problem.kind == "unit" and job.problem.channels
                shape = tile._replace(depth=0, tma_out=False)
                tried.setdefault((unit, shape), (job, tile))
        compile_tiles(tried.values())
    assert len(kernels) > 25
    assert any(constants(kernel)["BLOCK_N"] == 256 for kernel in kernels)
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_MEMORY[103], constants(kernel)
        assert constants(kernel)["BLOCK_M"] < 64 or "tcgen05.mma" in kernel.asm["ptx"]


def test_no_operand_is_refilled_while_wgmma_reads_it(hopper):
    """A product in flight needs one more buffer than the loads in flight."""
    tiled = [each for each in hopper if each.name == "codec_conv" and "wgmma" in each.asm["ptx"]]
    assert tiled
    for kernel in tiled:
        buffers = re.findall(r"local_alloc : \(\) -> \S+<(\d+)x\d+x\d+xf16", kernel.asm["ttgir"])
        assert set(buffers) == {str(kernel.metadata.num_stages)}, constants(kernel)
