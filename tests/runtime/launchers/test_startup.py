"""A server that cannot start ends with one line that names the cause."""

import json
import shutil
import subprocess

import pytest

from sglang_drama3.errors import CheckpointError
from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.launchers.server import run_server
from tests.servers import OUR_COMMAND, READY_TIMEOUT_S, free_port


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


async def test_a_codec_with_other_codebooks_is_refused_before_any_stage(copy):
    sizes = json.loads((copy / "codec.json").read_text())
    (copy / "codec.json").write_text(json.dumps(sizes | {"residual_codebooks": 5}))
    with pytest.raises(CheckpointError, match="num_codebooks is 10, but the codec has 6"):
        await run_server(Drama3ServerConfig(model_path=str(copy), device="cpu"), port=free_port())


async def test_a_missing_voices_folder_is_refused_before_the_checkpoint_is_sought(tmp_path):
    nowhere = str(tmp_path / "nowhere")
    config = Drama3ServerConfig(model_path=nowhere, api={"voices": {"dir": nowhere}})
    with pytest.raises(ValueError, match=r"api\.voices\.dir"):
        await run_server(config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codec.pth", "tokenizer.json"])  # read by a stage; by the API
def test_a_missing_file_is_named_last(copy, name):
    (copy / name).unlink()
    command = [*OUR_COMMAND, "--model-path", copy, "--device", "cpu", "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=READY_TIMEOUT_S)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert last.startswith("sglang-drama3 serve: ") and name in last
