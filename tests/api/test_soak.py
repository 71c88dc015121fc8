import pytest

from benchmarks import soak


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
