"""Keeps programs working that use a module, a name or an argument as a release called it.

`tests/release` finds what these tables lack. Every Python process imports this file, so at first it
may import only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# A name that starts with "kernels." is in `drama3_kernels`, and any other in this package.
MODULES = {
    "api.batch": "api.routes.batch",
    "api.body": "api.http.body",
    "api.casting": "api.requests.casting",
    "api.connection": "api.http.connection",
    "api.conventions": "api.requests.conventions",
    "api.failures": "api.http.failures",
    "api.gate": "api.http.gate",
    "api.media": "api.requests.media",
    "api.messages": "api.http.messages",
    "api.replies": "api.http.replies",
    "api.request": "api.requests.models",
    "api.schema": "api.routes.schema",
    "api.speech": "api.routes.speech",
    "api.text": "api.requests.text",
    "api.voices": "api.routes.voices",
    "api.websocket": "api.routes.websocket",
    "codec.selfcheck": "selfcheck.codec",
    "codec.verify": "verify.codec",
    "engine.forcing": "probes.forcing",
    "engine.rehearsal": "probes.dummy_step",
    "engine.selfcheck": "selfcheck.model",
    "engine.timing": "probes.timing",
    "engine.tuning": "tuning.model",
    "kernels.fused.attention_prompt": "kernels.fused.attention_prefill",
    "kernels.fused.deltanet_prompt": "kernels.fused.deltanet_prefill",
    "kernels.fused.experts": "kernels.fused.fp8_moe.experts",
    "kernels.fused.experts_flashinfer": "kernels.fused.fp8_moe.blackwell",
    "kernels.fused.experts_row": "kernels.fused.fp8_moe.one_row",
    "kernels.fused.moe": "kernels.fused.fp8_moe.layer",
    "kernels.fused.routing": "kernels.fused.fp8_moe.routing",
    "runtime.admission": "runtime.scheduling.admission",
    "runtime.cache": "runtime.kvcache.radix",
    "runtime.chunking": "runtime.scheduling.pacing",
    "runtime.client": "runtime.transport.client",
    "runtime.launch": "runtime.launchers.command",
    "runtime.pages": "runtime.kvcache.pages",
    "runtime.placement": "runtime.launchers.placement",
    "runtime.planner": "runtime.scheduling.planner",
    "runtime.register": "runtime.launchers.register",
    "runtime.scheduler": "runtime.scheduling.scheduler",
    "runtime.serve_backend": "runtime.launchers.serve_backend",
    "runtime.server": "runtime.launchers.server",
    "runtime.standins": "runtime.scheduling.setup",
    "runtime.take": "runtime.scheduling.take",
    "runtime.vocoder": "runtime.vocoding.stage",
    "runtime.warmup": "runtime.launchers.warmup",
    "runtime.watchdog": "runtime.transport.watchdog",
    "runtime.wire": "runtime.transport.wire",
    "tune": "tuning.command",
}
# For each of today's modules: "old", "Class.old" or "function(old)", and what that is called now.
# "Class.old" covers the constructor's argument too.
NAMES = {
    "codec.decoder": {"StreamDecoder.launch(chunks)": "packets"},
    "codec.graphs": {
        "GraphRunner.decode(chunks)": "packets",
        "GraphRunner.remember(chunk)": "packet",
    },
    "codec.network": {
        "Block.up": "resample",
        "DecoderState": "NetworkState",
        "Resampler.up": "linear",
        "Upsampler": "Resampler",
    },
    "codec.runner": {
        "EagerRunner.decode(chunks)": "packets",
        "EagerRunner.remember(chunk)": "packet",
        "Runner.decode(chunks)": "packets",
        "Runner.remember(chunk)": "packet",
        "count_frames(chunks)": "packets",
        "make_table(chunks)": "packets",
    },
    "engine.pending": {"PendingStep._drawn": "_sampled"},
    "engine.plan": {
        "Capacity.max_pieces": "max_prefills",
        "Prefill.draws": "is_last",
        "StepPlan.pieces": "prefills",
    },
    "engine.pools": {"MAX_PIECES": "MAX_PREFILLS"},
    "engine.shapes": {
        "Shape.chunks": "segments",
        "Shape.draws": "outputs",
        "Shape.pieces": "prefills",
        "prefill_segments(piece)": "prefill",
        "piece_chunks": "prefill_segments",
    },
    "engine.tables": {"write_slot(piece)": "prefill"},
    "kernels.batch": {
        "Batch.chunks": "segments",
        "Batch.draw_rows": "logit_rows",
        "Batch.drawn": "sampled",
        "Batch.has_prompts": "has_prefills",
        "Batch.pieces": "prefills",
        "CHUNK_ROWS": "SEGMENT_ROWS",
    },
    "kernels.codec.frames": {
        "Chunk": "Packet",
        "MAX_CHUNK": "MAX_PACKET",
        "fill_table(chunks)": "packets",
    },
    "kernels.fused": {"draw": "sample"},
    "kernels.fused.sampling": {"draw": "sample"},
    "kernels.reference": {"draw": "sample"},
    "kernels.reference.sampling": {
        "REDRAW": "RESAMPLE",
        "REDRAW_TEMPERATURE": "RESAMPLE_TEMPERATURE",
        "REDRAW_TOP_K": "RESAMPLE_TOP_K",
        "REDRAW_TOP_P": "RESAMPLE_TOP_P",
        "draw": "sample",
    },
    "model.forward": {
        "Draw": "Sampler",
        "Model.backbone(draw)": "sample",
        "Model.forward(draw)": "sample",
        "Model.neck(draw)": "sample",
        "Model.sample": "abridged",
        "Model.tail(draw)": "sample",
    },
    "probes.dummy_step": {"Rehearsal": "DummyStep"},
    "runtime.scheduling.pacing": {
        "ChunkPolicy": "PacketPolicy",
        "MAX_CHUNK_FRAMES": "MAX_PACKET_FRAMES",
        "Pacer.is_due(next_step_at)": "now",
    },
    "runtime.scheduling.scheduler": {"EngineScheduler.__init__(chunks)": "packets"},
    "runtime.scheduling.take": {
        "Take.drawn": "sampled",
        "Take.draws_left": "samples_left",
        "Take.is_heard": "continues",
    },
    "script.guard": {"SilenceGuard.drawn": "sampled"},
    "script.lead": {"Lead.put(chunk)": "packet"},
    "selfcheck.model": {"compare(rehearsal)": "dummy"},
    "synthetic.codec_weights": {"draw_codec": "random_codec"},
    "synthetic.model_weights": {"draw_shard": "random_shard"},
    "tuning.model": {"Gain.has_prompts": "has_prefills", "load_sample": "load_abridged"},
    "verify.takes": {"draw_takes": "sample_takes"},
}


def full_name(short: str) -> str:
    return f"drama3_{short}" if short.startswith("kernels.") else f"sglang_drama3.{short}"


_MODULES = {full_name(old): full_name(new) for old, new in MODULES.items()}
_NAMES = {full_name(module): names for module, names in NAMES.items()}


def _rename_argument(owner: "Any", name: str, old: str, new: str) -> None:
    from functools import wraps

    function = getattr(owner, name)
    if not hasattr(function, "renamed_arguments"):
        inner, renamed = function, dict[str, str]()

        @wraps(inner)
        def function(*args: "Any", **keywords: "Any") -> "Any":
            for key in renamed.keys() & keywords.keys():
                keywords[renamed[key]] = keywords.pop(key)
            return inner(*args, **keywords)

        function.renamed_arguments = renamed
        setattr(owner, name, function)
    function.renamed_arguments[old] = new


def _rename_attribute(cls: type, old: str, new: str) -> None:
    if callable(getattr(cls, new, None)):
        setattr(cls, old, getattr(cls, new))
        return
    setattr(cls, old, property(lambda it: getattr(it, new), lambda it, to: setattr(it, new, to)))
    if new in cls.__annotations__:
        _rename_argument(cls, "__new__" if issubclass(cls, tuple) else "__init__", old, new)


def _add_old_name(module: "Any", entry: str, new: str) -> None:
    path, _, argument = entry.removesuffix(")").partition("(")
    cls, _, name = path.rpartition(".")
    owner = getattr(module, cls) if cls else module
    if argument:
        _rename_argument(owner, name, argument, new)
    elif cls:
        _rename_attribute(owner, name, new)
    else:
        setattr(module, name, getattr(module, new))


def _add_old_names(module: "Any") -> None:
    from contextlib import suppress
    from importlib import import_module

    for entry, new in _NAMES[module.__name__].items():
        with suppress(AttributeError):  # a stale entry fails a test, and must not stop a server
            _add_old_name(module, entry, new)
    # A later import of `fused.moe` would put that module in the place of the function `fused.moe`.
    for old, new in _MODULES.items():
        package, _, name = old.rpartition(".")
        if package == module.__name__ and hasattr(module, name):
            sys.modules[old] = import_module(new)


class _Finder:
    """Loads a module that has old names and adds them, or hands out one that has moved."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _MODULES and name not in _NAMES:
            return None
        from importlib.machinery import ModuleSpec, PathFinder

        if name in _MODULES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_add(module: "Any") -> None:
                execute(module)
                _add_old_names(module)

            loader.exec_module = execute_and_add
        return spec

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        import warnings
        from importlib import import_module

        old, new = module.__name__, _MODULES[module.__name__]
        warnings.warn(f"{old} is now {new}", DeprecationWarning, stacklevel=2)
        sys.modules[old] = import_module(new)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _NAMES.keys() & sys.modules.keys():  # the kernels can be imported first
        _add_old_names(sys.modules[name])
