"""Our pipeline as SGLang-Omni sees it: two stages and their settings. No torch."""

import functools
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator
from sglang_omni.config.schema import (
    EngineArgs,
    EngineStageConfig,
    FactoryArgs,
    PipelineConfig,
    PlacementConfig,
    StageConfig,
    parse_memory_bytes,
)

from sglang_drama3.api.settings import ApiSettings
from sglang_drama3.hub import DEFAULT_MODEL
from sglang_drama3.runtime.hook import call_when_imported
from sglang_drama3.runtime.scheduling.admission import AdmissionPolicy
from sglang_drama3.runtime.scheduling.lanes import LanePolicy
from sglang_drama3.runtime.scheduling.pacing import PacketPolicy
from sglang_drama3.runtime.transport.wire import ENGINE_STAGE, VOCODER_STAGE

_USUAL_SLOTS = 256  # sizes the vocoder when the engine sizes itself


class Drama3EngineArgs(EngineArgs):
    """`tts_engine.engine`: the options that SGLang also has, under its names."""

    model_config = ConfigDict(extra="forbid")
    supported: ClassVar[tuple[str, ...]] = (
        "max_running_requests",
        "cuda_graph_max_bs",
        "max_queued_requests",
        "disable_radix_cache",
        "chunked_prefill_size",
        "context_length",
        "max_total_tokens",
        "mem_fraction_static",
        "quantization",
    )

    max_queued_requests: int | None = Field(default=None, ge=0)
    disable_radix_cache: bool | None = None
    chunked_prefill_size: int | None = Field(default=None, ge=1)
    context_length: int | None = Field(default=None, ge=2)
    quantization: Literal["fp8"] | None = None  # what the checkpoint is anyway


class Drama3EngineFactoryArgs(FactoryArgs):
    """`tts_engine.factory`."""

    model_config = ConfigDict(extra="forbid")
    supported: ClassVar[tuple[str, ...]] = (
        "state_dtype",
        "snapshots",
        "reserved_bytes",
        "chunks",
        "admission",
        "lanes",
    )

    state_dtype: Literal["bfloat16", "float32"] | None = None
    snapshots: int | None = Field(default=None, ge=0)
    reserved_bytes: int | None = None
    chunks: PacketPolicy = PacketPolicy()
    admission: AdmissionPolicy = AdmissionPolicy()
    lanes: LanePolicy = LanePolicy()

    @field_validator("reserved_bytes", mode="before")
    @classmethod
    def _parse_bytes(cls, value: int | str | None) -> int | None:
        return parse_memory_bytes("reserved_bytes", value)


class Drama3VocoderFactoryArgs(FactoryArgs):
    """`vocoder.factory`."""

    model_config = ConfigDict(extra="forbid")
    supported: ClassVar[tuple[str, ...]] = ("max_streams", "max_call_frames")

    max_streams: int | None = Field(default=None, ge=1)
    # Bounds how long one codec call can keep an urgent packet waiting.
    max_call_frames: int = Field(default=256, ge=1)


class Drama3EngineStage(EngineStageConfig):
    engine: Drama3EngineArgs = Field(default_factory=Drama3EngineArgs)
    factory: Drama3EngineFactoryArgs = Field(default_factory=Drama3EngineFactoryArgs)


class Drama3VocoderStage(StageConfig):
    factory: Drama3VocoderFactoryArgs = Field(default_factory=Drama3VocoderFactoryArgs)


class Drama3ServerConfig(PipelineConfig):
    """tts_engine -> vocoder, behind our own HTTP app."""

    model_config = ConfigDict(hide_input_in_errors=True)  # the input holds the API key
    architecture: ClassVar[str] = "FishOmniModel"
    stage_config_types: ClassVar[dict[str, type[StageConfig]]] = {
        ENGINE_STAGE: Drama3EngineStage,
        VOCODER_STAGE: Drama3VocoderStage,
    }

    model_path: str = DEFAULT_MODEL
    # "auto" is the GPU. Without one it is the CPU, but only for a small local checkpoint.
    device: Literal["auto", "cuda", "cpu"] = "auto"
    drain_timeout_s: float = Field(default=60.0, ge=0)  # for open requests, after SIGTERM
    # A step or codec call that lasts this long counts as a dead stage. None: by the device.
    hang_timeout_s: float | None = Field(default=None, gt=0)
    api: ApiSettings = Field(default_factory=ApiSettings)
    # The engine sizes its pools from the free memory, so stages share a GPU without budgets.
    placement: PlacementConfig = Field(
        default_factory=lambda: PlacementConfig(require_memory_fraction_for_colocation=False)
    )
    stages: list[StageConfig] = Field(
        default_factory=lambda: [
            Drama3EngineStage(
                name=ENGINE_STAGE,
                process="pipeline",
                factory_path="sglang_drama3.runtime.stages.create_engine",
                gpu=0,
                next=VOCODER_STAGE,
                stream_to=[VOCODER_STAGE],
            ),
            Drama3VocoderStage(
                name=VOCODER_STAGE,
                process="pipeline",
                factory_path="sglang_drama3.runtime.stages.create_vocoder",
                gpu=0,
                terminal=True,
                can_accept_stream_before_payload=True,
            ),
        ]
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_misread_key(cls, values: Any) -> Any:
        """Values with a `config_cls` come from YAML, which reads 0123 as 83 and `none` as unset."""
        api = values.get("api") if isinstance(values, dict) and "config_cls" in values else None
        if isinstance(api, dict) and not isinstance(key := api.get("api_key", ""), str):
            read_as = "empty" if key is None else f"a value of type {type(key).__name__}"
            raise ValueError(
                f"api.api_key was read as {read_as}; put the key in quotes, or leave the setting "
                "out to serve without one"
            )
        return values

    def model_post_init(self, context: Any = None) -> None:
        super().model_post_init(context)
        self._refuse_unsupported()
        _serve_our_app()

    def _refuse_unsupported(self) -> None:
        engine, vocoder = self.stage_named(ENGINE_STAGE), self.stage_named(VOCODER_STAGE)
        for path, group in (
            (f"{ENGINE_STAGE}.engine", engine.engine),
            (f"{ENGINE_STAGE}.factory", engine.factory),
            (f"{VOCODER_STAGE}.factory", vocoder.factory),
        ):
            for name, value in group:
                if value is not None and name not in group.supported:
                    raise ValueError(
                        f"sglang-drama3 does not support {path}.{name}; "
                        f"{path} takes {', '.join(group.supported)}"
                    )
        if engine.engine.mem_fraction_static and engine.factory.reserved_bytes:
            raise ValueError(
                f"set {ENGINE_STAGE}.engine.mem_fraction_static or "
                f"{ENGINE_STAGE}.factory.reserved_bytes, not both"
            )
        for stage in (engine, vocoder):
            if stage.gpu_memory_fraction is not None or stage.total_reserve_bytes is not None:
                raise ValueError(
                    f"sglang-drama3 takes no memory budget on {stage.name}; set "
                    f"{ENGINE_STAGE}.factory.reserved_bytes, the GPU memory to leave free"
                )
        replicated = any(process.num_replicas > 1 for process in self.processes.values())
        if replicated or engine.tp_size > 1 or vocoder.tp_size > 1:
            raise ValueError(
                "sglang-drama3 supports neither tp_size nor num_replicas above 1; "
                "run one server a GPU behind the router"
            )

    def stage_factory_kwargs(self, stage_name: str) -> dict[str, object]:
        """Defaults that depend on the other stage. A stage's own `factory` settings win."""
        engine, vocoder = self.stage_named(ENGINE_STAGE), self.stage_named(VOCODER_STAGE)
        slots = engine.engine.max_running_requests or _USUAL_SLOTS
        # A take keeps its vocoder stream a little longer than its engine slot.
        streams = vocoder.factory.max_streams or slots + max(4, slots // 8)
        if stage_name == VOCODER_STAGE:
            return {"max_streams": streams}
        return {"vocoder_streams": streams if vocoder.gpu == engine.gpu else 0}


@functools.cache
def _serve_our_app() -> None:
    """Hooks the launcher. Every launch route builds a config first, registered or not."""
    call_when_imported(
        "sglang_omni.serve.launcher", "sglang_drama3.runtime.launchers.server:install"
    )
