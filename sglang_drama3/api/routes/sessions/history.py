"""What a session's listener has been sent, which is all that the model may hear of it."""

import re
from dataclasses import replace

from sglang_drama3.prompt.text import SPEAKER_TAG, leading_speaker
from sglang_drama3.script.length import expected_frames, has_words
from sglang_drama3.script.speech import Clip, Scene, Speech
from sglang_drama3.takes import Codes

# Of a sentence that was broken off: a syllable, and as much as a reference needs.
_FEWEST_FRAMES, _MOST_FRAMES = 4, 200
_MOST_CHARS = 600
# A cue, a tag, a character of a script without spaces, or a word.
_UNIT = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|[\u0e00-\u0eff\u2e80-\u9fff]|[^\s\[<\u2e80-\u9fff]+")


class History:
    """A sentence is spoken on a copy of the scene, which counts only once it has been sent."""

    def __init__(self, speech: Speech) -> None:
        self._voice = _voice_of(speech)
        self._scene = Scene()
        self._has_clips = bool(speech.references or speech.previous_takes)
        self._stand_in: Clip | None = None  # the start of a sentence, until a whole one is sent
        self._speaker_tag = ""

    def suits(self, speech: Speech) -> bool:
        """Whether `speech` asks for the same voice, and so goes on from this."""
        return _voice_of(speech) == self._voice

    def attribute(self, sentence: str) -> str:
        """A sentence with no tag of its own belongs to whoever spoke last."""
        if self._speaker_tag and leading_speaker(sentence) is None:
            sentence = f"{self._speaker_tag} {sentence}"
        for tag in SPEAKER_TAG.finditer(sentence):
            self._speaker_tag = tag[0]
        return sentence

    def draft(self) -> Scene:
        return replace(self._scene)

    def keep(self, scene: Scene, takes: tuple[Clip, ...]) -> None:
        """For a sentence that was sent whole, as `takes`."""
        if self._stand_in and takes:
            stand_in, self._stand_in = self._stand_in, None
            scene.takes = takes
            scene.turns = {
                speaker: tuple(clip for clip in clips if clip is not stand_in) or clips
                for speaker, clips in scene.turns.items()
            }
        self._scene = scene

    def break_off(self, sentence: str, sent: Codes) -> None:
        """For a sentence of which only the frames `sent` went out.

        Nobody knows which words those hold, and a take that does not match its text misleads the
        model. So they are kept only while nothing else holds the voice.
        """
        scene = self._scene
        scene.chunks += 1  # the next sentence gets a seed of its own
        if sent.size:
            scene.heard = None
        if sent.shape[1] >= _FEWEST_FRAMES and not (self._has_clips or scene.takes):
            sent = sent[:, :_MOST_FRAMES]
            self._stand_in = Clip(_opening_words(sentence, sent.shape[1]), sent)
            scene.remember(self._stand_in)


def _voice_of(speech: Speech) -> tuple[object, ...]:
    clips = [
        (clip.text, clip.codes.tobytes()) for clip in speech.references + speech.previous_takes
    ]
    seed = speech.sampling.seed if speech.sampling.seeded and not clips else None
    return clips, speech.voice_description, seed


def _opening_words(sentence: str, frames: int) -> str:
    """As much of `sentence` as it takes about `frames` to say."""
    opening = sentence
    for unit in _UNIT.finditer(sentence):
        opening = sentence[: unit.end()]
        if len(opening) > _MOST_CHARS or (
            has_words(opening) and expected_frames(opening) >= frames
        ):
            break
    return opening
