"""The `reference-bracket-v1` prompt, and its forms for a described voice and for infill."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sglang_drama3.errors import CheckpointError, RequestError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.prompt.text import (
    SPEAKER_TAG,
    as_words,
    check_text,
    tag_transcript,
    tag_turn,
)
from sglang_drama3.takes import Codes, Prompt, Rows

MAX_PROMPT_ROWS = 8192
# A snapshot takes 30 MB, which is a poor trade for fewer rows than this. The prefix of a prompt
# with no reference is shorter; any usable reference makes it longer.
MIN_CACHED_ROWS = 32
_REMEMBERED_CHARS = 1024
_SYSTEM = "<|im_start|>system\n"
_CHARACTER = "Speaker"  # a described voice needs a name, and this one suggests no voice
_DESCRIBED = (
    f"Characters:\n- {_CHARACTER}: {{}}\n"
    "Voice every line of the script in order, with <|audio_separator|> between consecutive lines."
)
_PREFIX, _SUFFIX = "<|fim_prefix|>", "<|fim_suffix|>"
_INFILL = (
    f"fill in the missing part of the speech; the suffix follows {_SUFFIX} and the prefix follows\n"
)


@dataclass(frozen=True, slots=True)
class Clip:
    """Speech with its text: a reference, or an earlier take."""

    text: str
    codes: Codes


class PromptTooLongError(RequestError):
    """The prompt would pass the builder's `max_rows`."""


class PromptBuilder:
    """Builds prompts. Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, config: ModelConfig, take_rows: int | None = None
    ) -> None:
        """`take_rows` is the engine's limit on a prompt plus the frames sampled from it."""
        _check_tokenizer(tokenizer, config)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.config = config
        self.take_rows = sys.maxsize if take_rows is None else take_rows
        self.max_rows = min(MAX_PROMPT_ROWS, self.take_rows - 1)
        self._tokenizer = tokenizer
        self._remembered_rows = lru_cache(maxsize=512)(self._text_rows)
        # Each string is tokenised by itself: joining them would change the ids at the seams.
        task = "convert the provided text to speech"
        self._plain_opening = self._constant(_SYSTEM, task)
        self._cloning_opening = self._constant(_SYSTEM, f"{task} reference to the following:")
        self._user = self._constant("<|im_end|>\n", "<|im_start|>user\n")
        self._assistant = self._constant("<|im_end|>\n", "<|im_start|>assistant\n<|voice|>")

    @classmethod
    def load(cls, folder: Path, take_rows: int | None = None) -> "PromptBuilder":
        config, path = ModelConfig.load(folder), folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"cannot read {path}: {error}") from error
        return cls(tokenizer, config, take_rows)

    def build(
        self,
        text: str,
        references: Sequence[Clip] = (),
        previous_takes: Sequence[Clip] = (),
        shared_takes: int = 1,
        description: str | None = None,
    ) -> Prompt:
        """Checks the inputs and builds their prompt.

        Later prompts are expected to share the references, and the first `shared_takes` takes.
        A `description` of the voice stands in place of references.
        """
        check_text(text, "input")
        parts, line = [self._cloning_opening if references else self._plain_opening], tag_turn
        if description:
            if references:
                raise RequestError("voice_description", "cannot be sent with references")
            cast = _DESCRIBED.format(as_words(description))
            parts, line = [self._recurring_rows(_SYSTEM), self._recurring_rows(cast)], _named_turn
        for index, clip in enumerate(references):
            self._check_clip(clip, f"references[{index}]")
            heading = f"\n\n[Reference {index + 1}]\nText: {tag_transcript(clip.text)}\nSpeech: "
            parts += [self._recurring_rows(heading), self.audio_rows(clip.codes)]
        parts.append(self._user)
        shared = [sum(map(len, parts))]
        for index, clip in enumerate(previous_takes):
            self._check_clip(clip, f"previous_takes[{index}]")
            parts += [self._recurring_rows(line(clip.text)), self._assistant]
            parts += [self.audio_rows(clip.codes), self._user]
            if index + 1 == shared_takes:
                shared.append(sum(map(len, parts)))
        turn = self._text_rows(line(text))
        parts += [turn, self._assistant]

        total = sum(map(len, parts))
        if total > self.max_rows:
            voice = "voice_description" if description else "references"
            raise _too_long(total, self.max_rows, len(turn), shared[0], voice)
        # The tower reads one row ahead, so the last shared row cannot be cached.
        points = tuple(rows - 1 for rows in shared if rows > MIN_CACHED_ROWS)
        return Prompt(np.concatenate(parts), points)

    def build_infill(self, text: str, before: Codes, after: Codes) -> Prompt:
        """The prompt whose take is the speech between these frames. `text` is that of all three."""
        check_text(text, "transcript")
        for token in (_PREFIX, _SUFFIX):
            if token in text:
                raise RequestError("transcript", f"must not contain the control token {token}")
        turn = self._text_rows(f"{tag_turn(text)}\n")
        parts = [self._constant(_SYSTEM, _INFILL, _PREFIX), self._user, turn]
        parts += [self._recurring_rows(_SUFFIX), self.audio_rows(after)]
        parts += [self._recurring_rows(_PREFIX), self.audio_rows(before), self._assistant]
        if (total := sum(map(len, parts))) > self.max_rows:
            raise PromptTooLongError(
                "transcript",
                f"and the audio that is kept make a prompt of {total} tokens, above the limit of"
                f" {self.max_rows}; edit a shorter take",
            )
        return Prompt(np.concatenate(parts))

    def extend(self, prompt: Prompt, codes: Codes) -> Prompt:
        """The prompt that carries on a take after these frames."""
        return Prompt(np.concatenate([prompt.rows, self.audio_rows(codes)]), prompt.cache_points)

    def audio_rows(self, codes: Codes) -> Rows:
        rows = np.empty((codes.shape[1], 1 + self.config.codebooks), np.int32)
        rows[:, 1:] = codes.T
        rows[:, 0] = rows[:, 1] + self.config.semantic_start
        return rows

    def _text_rows(self, text: str) -> Rows:
        if len(text) > _REMEMBERED_CHARS:  # only the batch call releases the GIL
            tokens = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        rows = np.zeros((len(tokens), 1 + self.config.codebooks), np.int32)
        rows[:, 0] = tokens
        return rows

    def _recurring_rows(self, text: str) -> Rows:
        small = len(text) <= _REMEMBERED_CHARS
        return self._remembered_rows(text) if small else self._text_rows(text)

    def _constant(self, *segments: str) -> Rows:
        return np.concatenate([self._text_rows(segment) for segment in segments])

    def _check_clip(self, clip: Clip, field: str) -> None:
        check_text(clip.text, f"{field}.text")
        codes, books, size = clip.codes, self.config.codebooks, self.config.codebook_size
        shaped = codes.ndim == 2 and len(codes) == books and codes.size > 0
        if not shaped or codes.dtype.kind not in "iu" or codes.min() < 0 or codes.max() >= size:
            raise RequestError(
                f"{field}.vq_codes", f"must be {books} rows of integers from 0 to {size - 1}"
            )


def _named_turn(text: str) -> str:
    """A described voice's line, which has a name in place of speaker tags."""
    if SPEAKER_TAG.search(text):
        text = " ".join(filter(None, map(str.strip, SPEAKER_TAG.split(text)[::2])))
    return f"{_CHARACTER}: {' '.join(text.splitlines())}"


def _too_long(
    total: int, limit: int, text_rows: int, reference_rows: int, voice: str
) -> PromptTooLongError:
    """Blames the largest part of the prompt."""
    take_rows = total - text_rows - reference_rows
    shorten = "use fewer or shorter references" if voice == "references" else "shorten it"
    _, field, fix = max(
        (text_rows, "input", "shorten it, or let split_text cut it"),
        (reference_rows, voice, shorten),
        (take_rows, "previous_takes", "send fewer or shorter takes"),
    )
    return PromptTooLongError(
        field, f"makes a prompt of {total} tokens, above the limit of {limit}; {fix}"
    )


def _check_tokenizer(tokenizer: Tokenizer, config: ModelConfig) -> None:
    expected = {
        "<|im_end|>": config.eos_token,
        "<|semantic:0|>": config.semantic_start,
        f"<|semantic:{config.codebook_size - 1}|>": config.semantic_end,
    }
    for token in ("<|im_start|>", "<|voice|>", "<|speaker:0|>", *expected):
        found = tokenizer.token_to_id(token)
        if found is None:
            raise CheckpointError(f"tokenizer.json: {token} is missing")
        if found != expected.get(token, found):
            raise CheckpointError(
                f"tokenizer.json: {token} is token {found}, but config.json says {expected[token]}"
            )
