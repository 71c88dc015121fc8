"""Cuts text that arrives in fragments into sentences, as early as is safe."""

import re

import regex

from sglang_drama3.prompt.text import SPEAKER_TAG, WHITE_SPACE, speaker_tag
from sglang_drama3.script.cutter import Cutter, Part
from sglang_drama3.script.markdown import MarkdownReader

_TAG_SO_FAR = regex.compile(SPEAKER_TAG.pattern)
_LINE_BREAK = re.compile(r"(?<=\S)[^\S\n]*+\n[^\S\n]*+(?=\S)")


class SentenceSplitter:
    """Each sentence opens with its speaker's tag, once any tag has been seen."""

    def __init__(
        self,
        max_bytes: int,
        clauses: bool = False,
        *,
        language: str | None = None,
        markdown: bool = False,
    ) -> None:
        self.speaker: int | None = None
        self._options = max_bytes, language, clauses
        self._cutter = Cutter(*self._options)
        self._markdown = MarkdownReader() if markdown else None
        self._held = ""  # may be the start of a speaker tag
        self._after_tag = False

    def feed(self, fragment: str) -> list[str]:
        """The sentences that this fragment completes."""
        return self._read(self._markdown.feed(fragment) if self._markdown else fragment)

    def pause(self) -> list[str]:
        """For when the text has stopped coming: the waiting sentence, if it looks finished.

        Otherwise a sentence waits for the next word, since `com`, a closing mark or a hint may
        follow its stop.
        """
        sentences = self._read(self._markdown.pause()) if self._markdown else []
        return sentences if self._held else sentences + self._sentences(self._cutter.pause())

    def flush(self) -> list[str]:
        """Whatever is left to say."""
        sentences = self._read(self._markdown.flush()) if self._markdown else []
        held, self._held = self._held, ""
        return sentences + self._sentences(self._end_turn(held))

    def _read(self, fragment: str) -> list[str]:
        text, sentences, done = self._held + fragment, [], 0
        for tag in SPEAKER_TAG.finditer(text):
            parts = self._end_turn(text[done : tag.start()])
            # A cue before the first tag directs the first speaker.
            lead = self.speaker is None and len(parts) == 1 and not parts[0].has_words
            sentences += [] if lead else self._sentences(parts)
            self.speaker, self._after_tag, done = int(tag[1]), True, tag.end()
            if lead and parts[0].has_cue:
                sentences += self._sentences(self._cutter.feed(parts[0].text))
        angle = text.rfind("<", done)
        end = angle if angle >= 0 and _TAG_SO_FAR.match(text, angle, partial=True) else len(text)
        self._held = text[end:]
        return sentences + self._sentences(self._cutter.feed(text[done:end]))

    def _end_turn(self, rest: str) -> list[Part]:
        cutter, self._cutter = self._cutter, Cutter(*self._options)
        return cutter.feed(rest, final=True)

    def _sentences(self, parts: list[Part]) -> list[str]:
        sentences = []
        for part in parts:
            if part.has_words or part.has_cue:
                sentence = unwrap(part.text).strip(WHITE_SPACE)
                if self.speaker is not None:
                    touching = self._after_tag and part.text[0] not in WHITE_SPACE
                    sentence = speaker_tag(self.speaker) + " " * (not touching) + sentence
                sentences.append(sentence)
            self._after_tag = False
        return sentences


def unwrap(sentence: str) -> str:
    """A single line break inside a sentence is a space."""
    return _LINE_BREAK.sub(" ", sentence) if "\n" in sentence else sentence
