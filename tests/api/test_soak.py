import random

import pytest

from benchmarks import soak
from benchmarks.soak_requests import converted


@pytest.mark.slow
async def test_a_short_soak_gets_right_replies_and_leaves_nothing_held(server):
    cast = soak.Cast()
    sent, problems = await soak.send_mix(server.url, range(len(soak.KINDS)), 16, cast)
    assert sent.keys() == {"good", "bad", "cancelled"}
    assert problems == [] and cast.verdicts["right"]
    assert await soak.still_held(server.url) == {}


def test_the_soak_notices_another_voice():
    takes = [[[voice, voice]] * 10 for voice in range(3)]
    cast = soak.Cast(takes=takes)
    cast.check(1, {"vq_codes": takes[1]})
    cast.check(1, {"vq_codes": [[7, 7]] * 10})
    assert cast.verdicts == {"right": 1, "unclear": 1}
    with pytest.raises(AssertionError, match="sounds like another"):
        cast.check(1, {"vq_codes": takes[2]})


@pytest.mark.parametrize("ffmpeg", [True, False])
async def test_the_soak_asks_for_what_needs_pyav_only_if_the_server_has_it(ffmpeg):
    asked = []

    class Recorder(soak.Caller):
        async def speak(self, **fields):
            asked.append(fields)

    for seed in range(40):
        await converted(Recorder(None, "", random.Random(seed), ffmpeg=ffmpeg))
    assert any(fields["speed"] != 1 for fields in asked) == ffmpeg
    formats = {fields["response_format"] for fields in asked}
    assert bool(formats - {"pcm", "wav", "ulaw", "alaw"}) == ffmpeg
