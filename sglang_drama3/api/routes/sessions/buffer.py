"""The text that has arrived and is not ready to be spoken."""

from dataclasses import dataclass
from typing import Literal

from sglang_drama3.api.requests import text
from sglang_drama3.api.requests.models import SessionConfig
from sglang_drama3.script.markdown import MarkdownReader
from sglang_drama3.script.sentences import SentenceSplitter


@dataclass(frozen=True, slots=True)
class Cutting:
    """How a session's text is cut."""

    granularity: Literal["sentence", "clause", "none"] = "sentence"
    language: str | None = None
    markdown: bool = False

    @classmethod
    def of(cls, config: SessionConfig) -> "Cutting":
        # A duration is that of a turn, and cannot be shared out before the turn's text is known.
        timed = config.duration_frames or config.duration_seconds
        whole = timed or config.split_text is False
        return cls(
            "none" if whole else config.split_granularity or "sentence",
            config.language_code,
            config.text_format == "markdown",
        )


class TextBuffer:
    """Takes fragments, and gives plain sentences that have something to say."""

    def __init__(self, cutting: Cutting, max_bytes: int) -> None:
        self.cutting = cutting
        self._splitter = SentenceSplitter(
            max_bytes,
            clauses=cutting.granularity == "clause",
            language=cutting.language,
            markdown=cutting.markdown,
        )
        self._uncut: list[str] = []
        self._markdown = MarkdownReader() if cutting.markdown else None  # for uncut text
        self._after_return = False
        self.chars = 0  # that wait for a flush
        self.in_turn = False  # whether text has come since the last flush

    def feed(self, fragment: str) -> list[str]:
        self.in_turn = True
        # A CR LF that spans two fragments is one line break, and not the end of a paragraph.
        rest = fragment.removeprefix("\n") if self._after_return else fragment
        fragment, self._after_return = text.clean(rest), fragment.endswith("\r")
        if self.cutting.granularity != "none":
            return _speakable(self._splitter.feed(fragment))
        self._uncut.append(self._markdown.feed(fragment) if self._markdown else fragment)
        self.chars += len(fragment)
        return []

    def pause(self) -> list[str]:
        """The sentence that waits for its next word, if it looks finished."""
        return _speakable(self._splitter.pause())

    def flush(self) -> list[str]:
        whole = "".join(self._uncut) + (self._markdown.flush() if self._markdown else "")
        self._uncut, self.chars, self.in_turn = [], 0, False
        return _speakable([*self._splitter.flush(), whole])


def _speakable(sentences: list[str]) -> list[str]:
    """Cleans again, since a token may span two fragments."""
    return [sentence for sentence in map(text.clean, sentences) if text.has_speech(sentence)]
