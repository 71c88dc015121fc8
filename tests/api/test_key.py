"""The API key stays out of logs, errors and printed settings."""

import contextlib
import logging
import pickle

import pytest
from pydantic import ValidationError
from uvicorn.logging import AccessFormatter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sglang_drama3.api.settings import ApiSettings
from tests.api.helpers import SPEECH

KEY = "s3cr3t-w0rd"


def test_no_key_is_logged_at_any_level(start, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn")
    server = start(api_key=KEY, access_log=True)
    for offered in (KEY, f"{KEY}-typo"):
        bearer = {"Authorization": f"Bearer {offered}"}
        for query, headers in (("api_key", {}), ("api%5Fkey", {}), ("", bearer)):
            path = f"{SPEECH}/stream?a=1&{query}={offered if query else ''}"
            refusal = pytest.raises(InvalidStatus) if offered != KEY else contextlib.nullcontext()
            with (
                refusal,
                connect(f"ws://127.0.0.1:{server.port}{path}", additional_headers=headers),
            ):
                pass
            assert KEY not in server.client.get(path, headers=headers).text
    records = [record for record in caplog.records if record.name.startswith("uvicorn")]
    lines = [
        AccessFormatter("%(request_line)s").format(record)
        if record.name == "uvicorn.access"
        else record.getMessage()
        for record in records
    ]
    assert f"GET {SPEECH}/stream?<hidden> HTTP/1.1" in lines
    assert any(f'WebSocket {SPEECH}/stream?<hidden>" [accepted]' in line for line in lines)
    assert [line for line in lines if KEY in line] == []


def test_settings_keep_the_key_but_never_show_it():
    settings = ApiSettings(api_key=f"{KEY}\n")
    dumped = settings.model_dump()
    assert ApiSettings(**dumped).api_key == pickle.loads(pickle.dumps(settings)).api_key == KEY
    assert KEY not in f"{settings!r} {settings} {dumped} {settings.model_dump_json()}"


@pytest.mark.parametrize(
    "values", [{"api_key": " "}, {"api_key": "<hidden>"}, {"api_key": f"a\n{KEY}"}, {"apikey": KEY}]
)
def test_an_unusable_key_is_refused_without_being_shown(values):
    with pytest.raises(ValidationError, match=r"api_?key") as refusal:
        ApiSettings(**values)
    assert KEY not in str(refusal.value)
