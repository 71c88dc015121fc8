"""Requests generated from the OpenAPI document get replies that the document describes."""

from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from sglang_drama3.api.requests.models import SpeechRequest
from tests.api.conftest import connect
from tests.api.helpers import LINE, SPEECH, VOICES, codes, sound_file

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
OPERATIONS = [
    ("POST", SPEECH),
    ("POST", f"{SPEECH}/batch"),
    ("GET", f"{SPEECH}/{{speech_id}}"),
    ("POST", "/v1/audio/encode"),
    ("POST", "/v1/audio/decode"),
    ("POST", "/v1/audio/infill"),
    ("POST", "/v1/tts"),
    ("GET", VOICES),
    ("POST", VOICES),
    ("DELETE", f"{VOICES}/{{name}}"),
]
CASES = [
    (method, path, mode)
    for method, path in OPERATIONS
    for mode in GenerationMode
    if mode is GenerationMode.POSITIVE or "{" not in path  # any string is a valid id or name
]


@pytest.fixture(scope="module")
def documents(server):
    with connect(server) as client:
        reply = client.get("/openapi.json")
        yield {
            GenerationMode.POSITIVE: schemathesis.openapi.from_dict(reply.json()),
            GenerationMode.NEGATIVE: schemathesis.openapi.from_dict(reply.json(object_hook=_text)),
        }
        for name in client.get(f"{VOICES}?names_only=true").json()["uploaded_voice_names"]:
            client.delete(f"{VOICES}/{quote(name, safe='')}").raise_for_status()


def _text(schema):
    """Schemathesis 4.32 at times raises when it checks that a form with a file is invalid."""
    return {"type": "string"} if schema.get("format") == "binary" else schema


def test_the_document_lists_every_field_and_spelling(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    names = {*SpeechRequest.model_fields, *SpeechRequest.spellings}
    for model in ("SpeechRequest", "BatchRequest", "SessionConfig"):
        assert schemas[model]["properties"].keys() >= names


@pytest.mark.slow
@pytest.mark.parametrize(("method", "path", "mode"), CASES)
def test_generated_requests(server, documents, method, path, mode):
    """The server has paths and URLs off, so generated ones go nowhere."""
    operation, tried = documents[mode][path][method], set()

    @seed(0)
    @settings(
        max_examples=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(base_url=server.url, checks=CHECKS)
        if mode is GenerationMode.POSITIVE and isinstance(case.body, dict):
            for body in _one_field_at_a_time(case):
                if repr(body) in tried:
                    continue
                tried.add(repr(body))
                case.body = body
                case.call_and_validate(base_url=server.url, checks=CHECKS)

    check()


def _one_field_at_a_time(case):
    """A random body seldom passes every check, so each of its fields also joins a good request."""
    if case.path == SPEECH:
        good = {"input": LINE, "ref_audio_codes": codes(), "max_new_tokens": 3}
    elif case.path == VOICES and case.media_type == "application/json":
        good = {"name": "a", "take_id": "b"}
    elif case.path == VOICES:
        good = {"audio_sample": sound_file(), "name": "a", "consent": "b", "ref_text": "c"}
    else:
        return []
    return [good | {name: value} for name, value in case.body.items() if value is not None]
