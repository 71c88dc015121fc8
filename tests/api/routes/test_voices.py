"""The voice routes, and what a voice's name means."""

import numpy as np
import pytest

from tests.api.helpers import (
    LINE,
    VOICES,
    assert_refused,
    b64,
    compressed,
    outcome,
    sine,
    sound_file,
    speak,
    upload,
)
from tests.api.scripted import RATE

SHORT = {"max_new_tokens": 3, "seed": 1}


def take(client, **fields):
    found = outcome(client, speak(client, **SHORT, **fields).raise_for_status())
    return found["usage"]["prompt_tokens"], found["vq_codes"]


def reference_rows(scripted, **fields):
    speak(scripted.client, **fields).raise_for_status()
    return [row for row in scripted.backend.takes[-1].prompt.rows.tolist() if any(row[1:])]


def test_a_voice_is_uploaded_listed_used_and_deleted(client):
    name, clip = "Zoë 旁白", compressed("ipod", "aac")
    stored = upload(client, name, clip, "a.m4a", "audio/x-m4a", speaker_description="Calm").json()
    assert stored.pop("created_at") > 0
    assert stored == {
        "id": name,
        "object": "audio.voice",
        "name": name,
        "consent": "on file",
        "file_size": len(clip),
        "mime_type": "audio/x-m4a",
        "ref_text": "A short clip.",
        "speaker_description": "Calm",
    }
    listing = client.get(VOICES).json()
    assert {"id": name, "name": name} in listing["voices"]
    assert name in [voice["name"] for voice in listing["uploaded_voices"]]
    assert name in client.get(f"{VOICES}?names_only=true").json()["uploaded_voice_names"]

    inline = take(client, ref_audio=b64(clip), ref_text="A short clip.")
    assert take(client, voice=name.upper()) == take(client, references=[{"voice": name}]) == inline
    assert "warning" in upload(client, name).json()

    assert client.delete(f"{VOICES}/{name}").json()["success"] is True
    gone = client.delete(f"{VOICES}/{name}")
    assert (gone.status_code, gone.json()["success"]) == (404, False)
    assert_refused(speak(client, voice=name), "voice")


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"name": "n" * 300}, "name"),
        ({"name": "../escape"}, "name"),
        ({"name": "Default"}, "name"),
        ({"consent": None}, "consent"),
        ({"consent": "c" * 5000}, "consent"),
        ({"take_id": "speech-0"}, "take_id"),
        ({"ref_text": "\ufeff "}, "ref_text"),
        ({"ref_text": "<speaker:1> Hi."}, "ref_text"),
        ({"gain": "3"}, "gain"),
        ({"data": b""}, "audio_sample"),
        ({"data": sound_file(np.full(RATE, np.nan), subtype="FLOAT")}, "audio_sample"),
        ({"data": sound_file(sine(61, 4000), 4000)}, "audio_sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_by_name(client, fields, field):
    before = client.get(VOICES).json()
    assert_refused(upload(client, **{"name": "refused"} | fields), field)
    assert client.get(VOICES).json() == before


def test_an_upload_must_be_a_well_formed_form(client):
    assert_refused(client.post(VOICES, json={"name": "anna"}), "body")
    broken = {"content-type": "multipart/form-data; boundary=x"}
    assert client.post(VOICES, content=b"no parts here", headers=broken).status_code == 400
    assert_refused(client.post(VOICES, files={"name": (None, "anna")}), "audio_sample")


def test_an_upload_may_be_as_long_as_an_inline_clip(client):
    upload(client, "long", sound_file(sine(59, 4000), 4000)).raise_for_status()
    client.delete(f"{VOICES}/long").raise_for_status()


@pytest.mark.parametrize("filename", ["anna.txt", None])
def test_a_transcript_is_read_as_it_was_saved(client, filename):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
        saved = "It’s a “café”.\r\n".encode(encoding)
        files = {"audio_sample": sound_file(), "ref_text": (filename, saved)}
        reply = client.post(VOICES, data={"name": "saved", "consent": "yes"}, files=files)
        assert reply.json()["ref_text"] == "It’s a “café”.", encoding
    client.delete(f"{VOICES}/saved").raise_for_status()


@pytest.mark.parametrize("filename", ["anna.txt", None])
@pytest.mark.parametrize(
    ("words", "encoding"), [("Мы уйдём на рассвете.", "cp1251"), ("Dışarı çıkalım mı?", "cp1254")]
)
def test_the_caller_is_told_of_a_guessed_encoding(scripted, filename, words, encoding):
    def send(**fields):
        files = {"audio_sample": sound_file(), "ref_text": (filename, words.encode(encoding))}
        reply = scripted.client.post(VOICES, data=fields | {"consent": "yes"}, files=files).json()
        scripted.client.delete(f"{VOICES}/Zoë").raise_for_status()
        return reply

    guessed, named = send(name="Zoë"), send(name="Zoë", encoding=encoding)
    assert guessed["ref_text"] == words.encode(encoding).decode("cp1252")
    assert guessed["assumed_encodings"] == {"ref_text": "cp1252"} and "cp1252" in guessed["warning"]
    assert named["ref_text"] == words
    assert not {"assumed_encodings", "warning"} & named.keys()


def test_a_voice_without_a_transcript_is_a_reference_without_one(start):
    server = start()
    stored = upload(server.client, "anna", ref_text=None).json()
    assert (stored["ref_text"], "ref_text" in stored["warning"]) == ("", True)
    for reference in ({"voice": "anna"}, {"audio": b64(sound_file())}):
        speak(server.client, references=[reference | {"speaker": 1}]).raise_for_status()
    for fields in ({"voice": "anna"}, {"ref_audio": b64(sound_file())}):
        speak(server.client, **fields).raise_for_status()
    prompts = [take.prompt.rows.tolist() for take in server.backend.takes]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]


@pytest.mark.parametrize("form", [False, True])
def test_a_take_is_kept_as_a_voice_with_its_own_codes(client, form):
    designed = speak(client, voice_description="A calm voice", language="en", **SHORT)
    made = outcome(client, designed.raise_for_status())
    fields = {"name": "kept", "take_id": made["request_id"]}
    body = {"files": {key: (None, value) for key, value in fields.items()}}
    stored = client.post(VOICES, **body if form else {"json": fields}).raise_for_status().json()
    assert stored["ref_text"] == LINE and "warning" not in stored
    inline = take(client, ref_audio_codes=made["vq_codes"], ref_text=LINE)
    assert take(client, voice="kept") == inline
    client.delete(f"{VOICES}/kept").raise_for_status()


def test_a_take_that_cannot_be_kept_is_refused(scripted):
    scripted.backend.script.frames, scripted.backend.script.chunk_frames = 1400, 200
    long = speak(scripted.client, silence_guard=False).headers["x-sglang-omni-speech-id"]
    for take_id, problem in ((long, "longer than 60 s"), ("speech-0", "unknown")):
        reply = scripted.client.post(VOICES, json={"name": "kept", "take_id": take_id})
        assert problem in assert_refused(reply, "take_id")


def test_a_fingerprint_follows_the_clip_and_its_words(start, clips):
    def fingerprints(server):
        return server.client.get(VOICES).json()["fingerprints"]

    settings = {"voices": {"dir": str(clips)}, "default_voice": "ben", "voice_map": {"a": "anna"}}
    server, seen = start(**settings), []
    for fields in ({}, {"consent": "again"}, {"ref_text": "Other."}, {"data": sound_file(sine(1))}):
        upload(server.client, "cleo", **fields).raise_for_status()
        seen.append(fingerprints(server)["cleo"])
    assert seen[0] == seen[1] and len(set(seen)) == 3
    found = fingerprints(start(**settings))
    assert found == fingerprints(server)
    assert found["a"] == found["anna"] != found["ben"] == found["default"]


def test_a_voice_outlives_its_server_without_being_encoded_again(start):
    first = start()
    upload(first.client, "anna").raise_for_status()
    second = start()
    assert reference_rows(second, voice="anna") == reference_rows(first, voice="anna") != []
    assert second.backend.clips == []


def test_every_voice_and_model_in_the_pickers_works(strict):
    voices = [voice["id"] for voice in strict.get(VOICES).json()["voices"]]
    assert set(voices) == {"default", "alloy", "narrator", "anna", "ben"}
    for voice in voices:
        assert speak(strict, voice=voice, **SHORT).is_success
    for model in strict.get("/v1/audio/models").json()["models"]:
        assert speak(strict, model=model["id"], **SHORT).is_success


def test_the_router_is_not_told_of_shared_voices(strict):
    assert strict.get(f"{VOICES}?names_only=true").json() == {"uploaded_voice_names": []}
    assert_refused(strict.delete(f"{VOICES}/anna"), "name")
    assert_refused(strict.get(f"{VOICES}?names_only=perhaps"), "names_only")


def test_names_map_to_the_configured_voices(strict):
    anna, ben = take(strict, voice="anna"), take(strict, voice="ben")
    assert anna != ben
    assert take(strict, voice="alloy") == take(strict, voice="Narrator") == anna
    assert take(strict, voice="nova") == take(strict, voice="default") == take(strict) == ben


def test_a_setting_that_names_no_voice_stops_start_up(start, caplog):
    with pytest.raises(RuntimeError, match="refused to start"):
        start(voice_map={"alloy": "nobody"})
    assert "api.voice_map.alloy" in caplog.text


def test_openai_names_are_steady_voices_across_texts_and_servers(start):
    first, second = start(), start()
    alloy = reference_rows(first, voice="alloy", input="One.")
    assert alloy == reference_rows(first, voice="alloy", input="Two.") != []
    assert len(first.backend.takes) == 3
    assert alloy == reference_rows(second, voice="alloy") != reference_rows(second, voice="ash")
    assert reference_rows(first) == [] != reference_rows(first, model="tts-1")


def test_an_invented_voice_is_tried_again_after_a_failure(start):
    server = start()
    server.backend.script.fail_at = 0
    assert speak(server.client, voice="alloy").status_code == 500
    server.backend.script.fail_at = None
    assert reference_rows(server, voice="alloy")


def test_an_upload_takes_over_an_openai_name(start):
    server = start()
    upload(server.client, "alloy").raise_for_status()
    inline = reference_rows(server, ref_audio=b64(sound_file()))
    assert reference_rows(server, voice="alloy") == inline
