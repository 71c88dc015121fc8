"""The default server, with the vocoder in the engine's process."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from sglang_drama3.codec.decoder import StreamDecoder
from tests.runtime.launchers.speech import is_idle, speak
from tests.servers import start_server, wait_until

pytestmark = pytest.mark.slow


def test_streams_made_together_equal_whole_takes_and_a_lone_decode(server, checkpoint):
    def say(seed, **options):
        return speak(server, input=f"Line {seed}.", seed=seed, **options)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: say(seed, stream=True), range(4)))
    decoder = StreamDecoder(checkpoint, "cpu", max_streams=4)
    for seed, (streamed, outcome) in enumerate(together):
        whole, alone = say(seed)
        assert outcome["vq_codes"] == alone["vq_codes"] and outcome["finish_reason"] == "stop"
        codes = np.array(outcome["vq_codes"], np.int32)
        (lone,) = decoder.launch([(decoder.open(), codes)]).samples()
        assert np.abs(streamed - whole).max() <= 1 and np.abs(streamed - lone).max() <= 1
    wait_until(lambda: is_idle(server))


def test_long_text_is_spoken_in_full_in_a_low_context(endless, tmp_path):
    flags = ["--tts_engine.engine.context_length", 250, "--api.script.chunk_bytes", 20]
    with start_server(endless, *flags, log=tmp_path / "log") as server:
        _, outcome = speak(server, input="We go at dawn. " * 4, split_text=True, max_new_tokens=90)
    assert [chunk["frames"] for chunk in outcome["chunks"]] == [90] * 4


@pytest.mark.parametrize("path", ["generate", "pause_generation", "start_profile"])
def test_upstreams_other_routes_are_closed(server, path):
    assert httpx.post(f"{server.url}/{path}", json={}).status_code == 404
