"""Where voices live."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, field_validator

from sglang_drama3.voices.textfile import codec_name


class VoiceSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dir: str | None = Field(default=None, description="Read-only folder of clips and transcripts.")
    store_dir: str | None = Field(default=None, description="Folder for uploaded voices.")
    max_uploaded: int = Field(default=1000, ge=0, description="Most uploaded voices to keep.")
    encoding: str | None = Field(
        default=None, description="Encoding of the folder's transcripts that are not UTF-8."
    )

    @field_validator("encoding", mode="before")
    @classmethod
    def _known_encoding(cls, name: object) -> str | None:
        return None if name is None else codec_name(str(name))  # YAML reads 1251 as a number

    def chosen_store(self) -> Path | None:
        if self.store_dir:
            return Path(self.store_dir).expanduser()
        # SGLang-Omni's switch for its own store, whose files ours must not mix with.
        if speakers := os.environ.get("SPEAKER_SAMPLES_DIR"):
            return Path(speakers).expanduser() / "drama3"
        return None

    def store_path(self) -> Path:
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        return self.chosen_store() or Path(data).expanduser() / "sglang-drama3" / "voices"
