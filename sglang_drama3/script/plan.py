"""A request's chunks, and what each one hears."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sglang_drama3.errors import RequestError
from sglang_drama3.prompt.builder import PromptTooLongError
from sglang_drama3.prompt.text import SPEAKER_TAG, is_blank, speakers_of
from sglang_drama3.script.cast import check_line
from sglang_drama3.script.direction import directed_chunks, without_direction
from sglang_drama3.script.length import expected_frames
from sglang_drama3.script.markdown import plain_text
from sglang_drama3.script.speech import Clip, Speech
from sglang_drama3.script.splitter import byte_length, split_script
from sglang_drama3.script.studio import Studio
from sglang_drama3.takes import Prompt


def check_and_split(studio: Studio, speech: Speech) -> tuple[list[str], Prompt]:
    """Checks the whole request. Gives its chunks, and the first one's prompt. Blocks."""
    if speech.markdown:
        speech = replace(speech, text=plain_text(speech.text))
        if is_blank(SPEAKER_TAG.sub("", speech.text)):
            raise RequestError("input", "has nothing to say once its Markdown marks are dropped")
    check_line(speech.text, "input")
    given = {"references": speech.references, "previous_takes": speech.previous_takes}
    for name, clips in given.items():
        for index, clip in enumerate(clips):
            check_line(clip.text, f"{name}[{index}].text")
    if speech.voice_description and len(speakers_of(speech.text)) > 1:
        raise RequestError("voice_description", "is one voice, but input has several speakers")
    texts = directed_chunks(speech, studio.frame_rate, partial(_split, studio, speech))
    opening = _build(studio, speech, texts[0])
    if len(texts) > 1:
        _check_lengths(studio, speech, texts, opening)
    return texts, opening


def chunk_prompts(
    studio: Studio, speech: Speech, text: str, history: tuple[Clip, ...]
) -> Iterator[Prompt]:
    """Each hears the caller's takes, and less of the history than the one before.

    The first hears as much as fits beside the frames that the text should take.
    """
    frames = min(studio.frame_cap(speech, text), expected_frames(without_direction(text, speech)))
    for count in range(len(history), 0, -1):
        with suppress(PromptTooLongError):
            prompt = _build(studio, speech, text, history[:count])
            if len(prompt.rows) + frames <= studio.builder.take_rows:
                yield prompt
    yield _build(studio, speech, text)


def _check_lengths(studio: Studio, speech: Speech, texts: list[str], opening: Prompt) -> None:
    """Builds few prompts, since chunks with the same speakers differ only in their own words."""
    known = {frozenset(speakers_of(texts[0])): len(opening.rows)}
    for text in texts[1:]:
        speakers = frozenset(speakers_of(text))
        # A token is a byte or more, and normalisation at most triples the bytes.
        most = 3 * byte_length(without_direction(text, speech))
        if speakers not in known or known[speakers] + most > studio.builder.max_rows:
            known[speakers] = len(_build(studio, speech, text).rows)


def _split(studio: Studio, speech: Speech, text: str, language: str | None) -> list[str]:
    if not (speech.split_text or speech.split_turns):
        return [text]
    chunks = split_script(
        text,
        studio.settings.chunk_bytes if speech.split_text else sys.maxsize,
        studio.settings.chunk_speakers,
        language=language,
        split_turns=speech.split_turns,
    )
    return chunks or [text]


def _build(studio: Studio, speech: Speech, text: str, history: tuple[Clip, ...] = ()) -> Prompt:
    references, given = speech.references, speech.previous_takes
    if speech.split_turns:
        speakers = speakers_of(text)
        references, given = _heard_by(speakers, references), _heard_by(speakers, given)
    shared = len(given) + 1 if history else 1
    return studio.builder.build(text, references, given + history, shared, speech.voice_description)


def _heard_by(speakers: set[int], clips: tuple[Clip, ...]) -> tuple[Clip, ...]:
    """The clips in which one of these speakers speaks."""
    return tuple(clip for clip in clips if speakers & speakers_of(clip.text))
