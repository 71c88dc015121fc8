"""JSON, MessagePack and forms: their limits, and that no body gets anything but an answer."""

import json

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from sglang_drama3.api.http import parsing
from sglang_drama3.api.http.forms import read_form
from sglang_drama3.api.http.parsing import parse_msgpack, parse_object
from sglang_drama3.errors import RequestError
from tests.api.helpers import SPEECH, assert_refused, speak

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=5)
OBJECTS = st.dictionaries(
    st.text(max_size=5),
    st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=5),
    max_size=3,
)
DAMAGE = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=3)), max_size=3
)


def damaged(data, damage):
    data = bytearray(data)
    for place, dropped, added in damage:
        place %= len(data) + 1
        data[place : place + dropped] = added
    return bytes(data)


def part(name, content, headers=b""):
    disposition = b'Content-Disposition: form-data; name="%b"' % name
    return b"--x\r\n%b%b\r\n\r\n%b\r\n" % (disposition, headers, content)


async def form(*parts, content_type=b"multipart/form-data; boundary=x", step=1 << 16):
    body = b"".join(parts)
    pieces = [body[start : start + step] for start in range(0, len(body), step)]

    async def receive():
        piece = pieces.pop(0) if pieces else b""
        return {"type": "http.request", "body": piece, "more_body": bool(piece)}

    request = Request({"type": "http", "headers": [(b"content-type", content_type)]}, receive)
    return await read_form(request, ["clip"], ["words"])


CLIP, END = part(b"clip", b"\r\n--\xff\r\n", b'; filename="a"'), b"--x--\r\n"
RUSSIAN = "Мы уйдём на рассвете."


@pytest.mark.parametrize(
    "value",
    [
        b"[" + (b"[" * 500 + b"]" * 500 + b",") * 10_000 + b"0]",
        b"[" + b"{}," * 200_000 + b"0]",
        b"[" + b"0," * 600_000 + b"0]",
    ],
    ids=["nested lists", "objects", "numbers"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_past_the_limits_is_refused_unparsed(monkeypatch, value, encoding):
    monkeypatch.setattr(parsing.orjson, "loads", pytest.fail)
    with pytest.raises(RequestError, match="body: holds more than"):
        parse_object(f'{{"input": {value.decode()}}}'.encode(encoding))


@pytest.mark.parametrize(
    "value", [b"\x91" * 1_000_000 + b"\0", b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff"]
)
def test_messagepack_past_the_limits_is_refused_unparsed(monkeypatch, value):
    monkeypatch.setattr(parsing.msgpack, "unpackb", pytest.fail)
    with pytest.raises(RequestError, match=r"body: (holds more than|is not one whole)"):
        parse_msgpack(b"\x81\xa1a" + value)


def test_the_longest_prompt_and_text_are_within_the_limits():
    body = {"input": "[a], " * 40_000, "ref_audio_codes": [[1023] * 8192] * 10}
    assert parse_object(json.dumps(body).encode()) == parse_msgpack(msgpack.packb(body)) == body


@pytest.mark.parametrize(
    ("parse", "pack"),
    [(parse_object, lambda value: json.dumps(value).encode()), (parse_msgpack, msgpack.packb)],
    ids=["json", "msgpack"],
)
def test_a_whole_body_is_kept_and_a_damaged_one_parses_or_is_refused(parse, pack):
    @QUICK
    @given(OBJECTS, DAMAGE)
    def check(value, damage):
        assert parse(pack(value)) == value
        try:
            assert isinstance(parse(damaged(pack(value), damage)), dict)
        except RequestError as error:
            assert len(str(error)) < 300

    check()


def test_json_in_a_legacy_encoding_is_refused_until_its_charset_is_named(scripted):
    body = json.dumps({"input": RUSSIAN}, ensure_ascii=False).encode("cp1251")
    assert "charset" in assert_refused(scripted.client.post(SPEECH, content=body), "input")
    named = {"content-type": "application/json; charset=windows-1251"}
    scripted.client.post(SPEECH, content=body, headers=named).raise_for_status()
    speak(scripted.client, input=RUSSIAN).raise_for_status()
    legacy, clean = (take.prompt.rows.tolist() for take in scripted.backend.takes)
    assert legacy == clean


@pytest.mark.parametrize("step", [1, 7, 1000])
async def test_a_form_is_the_same_however_it_arrives(step):
    found = await form(CLIP, part(b"words", RUSSIAN.encode()), END, step=step)
    assert (found.files["clip"].data, found.texts) == (b"\r\n--\xff\r\n", {"words": RUSSIAN})
    assert found.assumed_header() == {}


async def test_a_forms_encoding_is_told_or_named():
    words = "It’s late".encode("mac-roman")
    guessed = await form(part(b"words", words), END)
    assert guessed.assumed_header() == {"x-assumed-encoding": f"words={guessed.assumed['words']}"}
    whole = b"multipart/form-data; charset=macintosh; boundary=x"
    for named in (
        await form(part(b"words", words), part(b"encoding", b"mac-roman"), END),
        await form(part(b"words", words, b"\r\nContent-Type: text/plain; charset=macintosh"), END),
        await form(part(b"words", words), END, content_type=whole),
    ):
        assert (named.texts, named.assumed) == ({"words": "It’s late"}, {})


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([CLIP, CLIP], "clip: must be sent once"),
        ([part(b"clip", b"a.wav")], "clip: must be sent as a file"),
        ([part(b"gain", b"3")], "gain: is not a field"),
        ([part(b"words", b"a" * 70_000)], "words: must be at most"),
        ([part(b"encoding", b"klingon")], "encoding: cannot be read as"),
        ([part(b"words", b"a", b"\r\nA: b" * 100_000)], "body: "),
        ([b"\r\n" * 1_000_000, CLIP], "body: "),
    ],
)
async def test_a_bad_form_is_refused_by_name(parts, problem):
    with pytest.raises(RequestError, match=problem):
        await form(*parts, END)


@QUICK
@given(DAMAGE)
async def test_a_damaged_form_is_read_or_refused(damage):
    try:
        found = await form(damaged(CLIP + part(b"words", b"Hello.") + END, damage))
    except RequestError:
        return
    assert {*found.files, *found.texts} <= {"clip", "words"}
