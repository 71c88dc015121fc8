"""Requests over HTTP, with their outcomes."""

import re
from dataclasses import dataclass

import httpx
import numpy as np

END, VOICE = "<|im_end|>\n", "<|im_start|>assistant\n<|voice|>"


@dataclass
class Reply:
    id: str
    samples: np.ndarray
    outcome: dict

    @property
    def codes(self):
        return np.array(self.outcome["vq_codes"], np.int32)

    @property
    def usage(self):
        return self.outcome["usage"]

    @property
    def events(self):
        return [(event["kind"], event["action"]) for event in self.outcome["guard"]]


def post(url, text, **fields):
    body = {"input": text, "response_format": "pcm", **fields}
    return httpx.post(f"{url}/v1/audio/speech", json=body, timeout=300)


def say(url, text, **fields):
    response = post(url, text, **fields)
    assert response.status_code == 200, response.text
    speech_id = response.headers["X-SGLang-Omni-Speech-Id"]
    outcome = httpx.get(f"{url}/v1/audio/speech/{speech_id}").raise_for_status().json()
    reply = Reply(speech_id, np.frombuffer(response.content, np.int16), outcome)
    assert len(reply.samples) == 2048 * reply.usage["completion_tokens"]
    assert reply.codes.shape == (10, reply.usage["completion_tokens"])
    return reply


def inline(clip, **fields):
    return {"text": clip.text, "vq_codes": clip.codes.tolist(), **fields}


def tokens(builder, *strings):
    """Each string is tokenised by itself."""
    encode = builder._tokenizer.encode
    return [token for text in strings for token in encode(text, add_special_tokens=False).ids]


def layout(builder, prompt):
    """A prompt as text, with a count in place of each run of audio."""
    text = builder._tokenizer.decode(prompt.rows[:, 0], skip_special_tokens=False)
    return re.sub(r"(?:<\|semantic:\d+\|>)+", lambda run: f"({run[0].count('<')} frames)", text)
