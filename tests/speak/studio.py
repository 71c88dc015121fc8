"""`speak` against the real API, in front of a model whose sound depends on its prompt and seed."""

import asyncio
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from tokenizers import Tokenizer

from sglang_drama3.errors import BackendError
from sglang_drama3.speak import main
from sglang_drama3.takes import AudioPacket, TakeEnd

KEY, RATE, FRAME = "secret", 44100, 2048
FRAMES = 12
SECONDS = FRAMES * FRAME / RATE


@dataclass
class Asked:
    prompt: str
    text: str  # the last user turn, without its speaker tag
    voice: bytes  # the codes of the references
    take: object


class Studio:
    """`frames`, `failures` and `held` apply to each take whose text holds one of their words."""

    def __init__(self, checkpoint, capsys):
        self._tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._capsys = capsys
        self.frames, self.failures, self.held = {}, {}, set()
        self.asked, self.running, self.most_running = [], 0, 0
        self.shape = lambda signal: signal

    def use(self, server):
        self.server, self.url = server, server.url
        server.backend.reset()
        server.backend.generate = self._generate
        return self

    def speak(self, *options, script=None, name="scene.txt"):
        """Returns the exit code. `asked`, `out` and `messages` are then those of this run."""
        if script is not None:
            Path(name).write_text(script)
        self.asked = []
        code = main([name, "-o", "out.wav", "--url", self.url, *options])
        self.out, self.messages = self._capsys.readouterr()
        return code

    @property
    def said(self):
        """The texts of the takes that had a voice to follow, so no auditions."""
        return sorted(a.text for a in self.asked if a.voice and a.take.max_frames > 1)

    def take_of(self, words):
        (asked,) = (a for a in self.asked if a.voice and words in a.text)
        return asked

    async def _generate(self, take):
        rows = take.prompt.rows
        prompt = self._tokenizer.decode(rows[:, 0], skip_special_tokens=False)
        text = prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        text = re.sub(r"<\|speaker:\d+\|> ?", "", text)
        codes = rows[:, 1:][rows[:, 1:].any(axis=1)]
        self.asked.append(Asked(prompt, text, codes.tobytes(), take))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(0)
            while any(word in text for word in set(self.held)):
                await asyncio.sleep(0.005)
            for word, times in self.failures.items():
                if word in text and times:
                    self.failures[word] -= 1
                    raise BackendError("the vocoder died")
            frames = next((n for word, n in self.frames.items() if word in text), FRAMES)
            rng = np.random.default_rng([take.sampling.seed % 2**64, zlib.crc32(rows.tobytes())])
            if count := min(frames, take.max_frames):
                tone = 8000 * np.sin(np.arange(count * FRAME) * rng.uniform(0.04, 0.08))
                codes = rng.integers(1, 64, size=(10, count), dtype=np.int32)
                yield AudioPacket(codes, self.shape(tone).astype(np.int16))
            yield TakeEnd("stop" if frames < take.max_frames else "length", 0, 0.25)
        finally:
            self.running -= 1


def samples(path="out.wav"):
    return soundfile.read(path, dtype="int16")[0]


def manifest():
    return json.loads(Path("out.speak.json").read_text())


def take_paths():
    return [Path(line["parts"][0]["path"]) for line in manifest()["lines"]]


def takes():
    return [samples(path) for path in take_paths()]
