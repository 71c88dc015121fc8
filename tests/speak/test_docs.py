"""The examples of docs/speak.md, as pasted but for the server's address."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from sglang_drama3.speak import main
from tests.servers import ROOT

DOCS = (ROOT / "docs" / "speak.md").read_text()


@pytest.mark.slow
def test_examples(studio):
    command = (
        f'sglang-drama3() {{ "{sys.executable}" -m sglang_drama3 "$@" --url {studio.url}; }}\n'
    )
    examples = "".join(re.findall(r"^```bash\n(.*?)^```", DOCS, re.MULTILINE | re.DOTALL))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(["bash", "-ec", command + examples], env=environment, check=True)
    for name in ("scene.wav", "book/01 Low Tide.mp3", "lines/gate/halt.ogg", "lines/shop_01.ogg"):
        assert soundfile.info(name).duration > 0.5
    assert soundfile.info("film.wav").frames == 5.5 * 48000
    assert Path("book.m4b").read_bytes()[4:8] == b"ftyp"


def test_every_flag_is_described(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    flags = set(re.findall(r"(?m)^  (--[a-z-]+)", capsys.readouterr().out))
    assert flags == set(re.findall(r"--[a-z][a-z-]+", DOCS)) - {"--demo"}
