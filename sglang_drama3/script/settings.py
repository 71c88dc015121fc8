"""What an operator decides about splitting, the silence guard and kept outcomes."""

from pydantic import BaseModel, ConfigDict, Field, model_validator


class GuardSettings(BaseModel):
    """The defaults come from others' reports on the real weights. Lengths are in frames."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    silence_dbfs: float = Field(
        default=-45.0, le=0, description="A frame with a lower RMS is silent."
    )
    silence_below_voice_db: float = Field(
        default=25.0, gt=0, description="With a quiet voice, it must also be this far below that."
    )
    hum_frames: int = Field(default=96, ge=2, description="Audible frames judged for a hum.")
    hum_codes: int = Field(
        default=32, ge=0, description="They hum if they have at most this many first codes."
    )
    kept_frames: int = Field(default=78, ge=1, description="Frames of a pause that go out at once.")
    stuck_frames: int = Field(default=128, ge=2, description="A pause this long is redrawn.")
    resume_frames: int = Field(
        default=3, ge=1, description="Audible frames in a row that end a pause."
    )
    max_redraws: int = Field(default=6, ge=0, description="Redraws and retries of one chunk.")
    min_speech_frames: int = Field(
        default=3, ge=0, description="A take with fewer audible frames is retried."
    )
    babble_pause_ratio: float = Field(
        default=2.0, gt=0, description="A take this many times too long ends at a pause."
    )
    babble_ratio: float = Field(
        default=3.0, gt=0, description="At this multiple, plus `stuck_frames`, it ends in any case."
    )

    @model_validator(mode="after")
    def _check_order(self) -> "GuardSettings":
        if self.kept_frames >= self.stuck_frames:
            raise ValueError("kept_frames must be below stuck_frames")
        if self.hum_codes >= self.hum_frames:
            raise ValueError("hum_codes must be below hum_frames")
        return self


class ScriptSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_input_chars: int = Field(default=100_000, ge=1)
    max_new_tokens: int = Field(
        default=2048, ge=1, description="Frames a chunk, unless the request says."
    )
    chunk_bytes: int = Field(default=300, ge=16, description="UTF-8 bytes of text in a chunk.")
    chunk_speakers: int = Field(default=3, ge=1, description="Distinct speakers in a chunk.")
    max_lead_seconds: float = Field(
        default=30.0, gt=0, description="Unread audio that pauses a request."
    )
    max_outcomes: int = Field(default=4096, ge=1, description="Outcomes kept.")
    max_outcome_bytes: int = Field(default=256 << 20, ge=1, description="Memory for kept outcomes.")
    guard: GuardSettings = Field(default_factory=GuardSettings)
