"""Writes the files of a synthetic checkpoint."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from sglang_drama3.codec import layout as codec_layout
from sglang_drama3.codec.config import CodecConfig
from sglang_drama3.model import layout
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.synthetic.codec_weights import random_codec
from sglang_drama3.synthetic.model_weights import random_shard
from sglang_drama3.synthetic.noise import Noise
from sglang_drama3.synthetic.sizes import SIZES, model_config
from sglang_drama3.synthetic.tokenizer import build_tokenizer

_WRITERS = 8


def write_checkpoint(folder: Path, size: str = "tiny", seed: int = 0) -> Path:
    """Fills `folder`, which must be new or empty, and returns it.

    The full size is drawn on the GPU if there is one, so its values also depend on the device.
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose a new folder")
    sizes, full = SIZES[size], size == "full"
    noise = Noise(seed, torch.device("cuda" if full and torch.cuda.is_available() else "cpu"))
    raw_config = model_config(sizes)
    config = ModelConfig.parse(raw_config)
    shards = _shards(config)

    def write_shard(file: str) -> None:
        tensors = random_shard(config, shards[file], noise, sizes.ends)
        save_file(tensors, folder / file, {"format": "pt"})

    if sizes.codec is not None:
        _write_json(folder / "codec.json", sizes.codec)
    with ThreadPoolExecutor(_WRITERS) as pool:
        jobs = [pool.submit(_write_codec, folder, noise)]
        jobs += [pool.submit(write_shard, file) for file in shards]
        build_tokenizer(sizes).save(str(folder / "tokenizer.json"))
        for job in tqdm(jobs, "Writing synthetic weights", unit="file", disable=not full):
            job.result()
    weight_map = {name: file for file, shapes in shards.items() for name in shapes}
    _write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    # Last, so that an interrupted run leaves nothing that passes for a checkpoint.
    _write_json(folder / "config.json", raw_config)
    return folder


def _shards(config: ModelConfig) -> dict[str, layout.Shapes]:
    """A file for each backbone layer, one for the tower and one for the rest."""
    parts: dict[str, layout.Shapes] = defaultdict(dict)
    for name, shape in layout.tensor_shapes(config).items():
        owner = re.match(r"model\.language_model\.layers\.\d+|audio_decoder", name)
        parts[owner[0] if owner else ""][name] = shape
    return {
        f"model-{number:05d}-of-{len(parts):05d}.safetensors": shapes
        for number, shapes in enumerate(parts.values(), 1)
    }


def _write_codec(folder: Path, noise: Noise) -> None:
    shapes = codec_layout.tensor_shapes(CodecConfig.load(folder))
    torch.save(random_codec(shapes, noise), folder / "codec.pth")


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1))
