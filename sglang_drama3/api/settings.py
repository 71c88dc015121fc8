"""The `api:` section of the pipeline config. Light: no FastAPI, no torch."""

from pydantic import BaseModel, ConfigDict, Field

from sglang_drama3.api.key import KEY_VARIABLE, ApiKey
from sglang_drama3.script.settings import ScriptSettings
from sglang_drama3.voices.settings import VoiceSettings


class ApiSettings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    api_key: ApiKey | None = Field(
        default=None,
        repr=False,
        exclude_if=lambda key: key is None,  # so a null in a config is one that its user wrote
        description=f"Bearer key that the API requires. By default ${KEY_VARIABLE}.",
    )
    public_voice_names: bool = Field(
        default=False,
        description="List the names of uploaded voices without the key, as the router needs.",
    )
    admin_routes: bool = Field(
        default=False, description="Serve SGLang-Omni's admin routes, which can pause the engine."
    )
    allowed_origins: list[str] = Field(
        default=["*"],
        description="Web origins that may call the server; without a key, * cannot change voices.",
    )
    allowed_media_paths: list[str] = Field(
        default=[],
        description="Folders from which references may be read; ~, $TMPDIR and * are expanded.",
    )
    allowed_media_domains: list[str] = Field(
        default=[],
        description="Hosts from which references may be fetched; * matches public ones only.",
    )
    root_path: str = Field(
        default="",
        pattern=r"^(/[A-Za-z0-9._~-]+)*/?$",
        description="The path prefix, such as /tts, under which a proxy serves this server.",
    )
    page: bool = Field(default=True, description="Serve a page for trying voices at /.")
    openai_conventions: bool = Field(
        default=False, description="Give every request OpenAI's defaults, whatever its model."
    )
    default_voice: str | None = Field(
        default=None, description="Stored voice for requests that name none."
    )
    voice_map: dict[str, str] = Field(
        default={}, description="Other names for stored voices, such as alloy: anna."
    )
    max_requests: int = Field(
        default=1024,
        ge=1,
        description="Requests open at once; more get 503. For a live one, only live ones count.",
    )
    max_batch_items: int = Field(default=32, ge=1, description="Items in one batch request.")
    max_body_bytes: int = Field(default=64 << 20, ge=1024, description="Larger bodies get 413.")
    max_total_body_bytes: int = Field(
        default=2 << 30,
        ge=1024,
        description="Bodies and WebSocket messages held at once; more large ones get 503.",
    )
    reader_timeout_s: float = Field(
        default=60.0,
        gt=0,
        description="Seconds that a caller may take over its headers, or neither read nor send.",
    )
    access_log: bool = Field(default=False, description="Log a line for every request.")
    script: ScriptSettings = Field(default_factory=ScriptSettings)
    voices: VoiceSettings = Field(default_factory=VoiceSettings)
