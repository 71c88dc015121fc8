"""The fields of `POST /v1/audio/voices`."""

from typing import Annotated

from pydantic import Field

from sglang_drama3.api.requests import text
from sglang_drama3.api.requests.models import Name, Transcript, Wire

Note = Annotated[str, Field(max_length=2000)]


class NewVoice(Wire):
    """A voice to store: from the file `audio_sample` in a form, or from `take_id`."""

    name: Name
    take_id: Name | None = Field(None, description="A recent reply's X-SGLang-Omni-Speech-Id.")
    ref_text: Transcript | None = Field(None, description="The words. A take has its own.")
    consent: Note | None = Field(None, description="Required with a clip. Stored as it is.")
    speaker_description: Note | None = None

    def transcript(self) -> str | None:
        return None if self.ref_text is None else text.speakable(self.ref_text, "ref_text").strip()

    def notes(self) -> dict[str, str | int]:
        notes = {"consent": self.consent, "speaker_description": self.speaker_description}
        return {name: text.clean(note).strip() for name, note in notes.items() if note}
