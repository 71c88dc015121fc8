"""Keeps programs that import a module under its earlier name working.

Every Python process imports this file, so it may import only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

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
NAMES = {
    "ChunkPolicy": "PacketPolicy",
    "MAX_CHUNK_FRAMES": "MAX_PACKET_FRAMES",
    "Rehearsal": "DummyStep",
    "load_sample": "load_abridged",
}


class _Finder:
    """Comes last among the finders, so it sees only imports that would otherwise fail."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        package, _, module = name.partition(".")
        if package != __package__ or module not in MODULES:
            return None
        from importlib.util import spec_from_loader

        return spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        import warnings
        from importlib import import_module

        new = import_module(f"{__package__}.{MODULES[module.__name__.partition('.')[2]]}")
        warnings.warn(f"{module.__name__} is now {new.__name__}", DeprecationWarning, stacklevel=2)
        module.__getattr__ = lambda name: getattr(new, NAMES.get(name) or name)


def install() -> None:
    sys.meta_path.append(_Finder())
