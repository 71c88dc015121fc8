"""The names of SGLang and SGLang-Omni that we rely on. Run this first when a pin moves."""

import ast
import inspect
import re
from importlib.metadata import version

import pytest
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang_omni.comm import stage_io
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.pipeline.stage.runtime import Stage
from sglang_omni.scheduling.message import StageScheduler
from sglang_omni.scheduling.omni_scheduler import OmniScheduler
from sglang_omni.serve import launcher

from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.kvcache.pages import PageStack
from sglang_drama3.runtime.kvcache.radix import SnapshotCache
from sglang_drama3.runtime.kvcache.slots import SlotQueue
from sglang_drama3.runtime.launchers import server
from sglang_drama3.runtime.scheduling.pacing import MAX_PACKET_FRAMES
from sglang_drama3.runtime.scheduling.scheduler import EngineScheduler
from sglang_drama3.runtime.transport import client
from sglang_drama3.runtime.vocoding.stage import VocoderScheduler
from tests.runtime.scheduling.exact import ExactEngine
from tests.runtime.scheduling.harness import Harness
from tests.runtime.scheduling.test_scheduler import take
from tests.servers import ROOT

RUNTIME = ROOT / "sglang_drama3" / "runtime"
PRIVATE_NAMES = {"_add_request_to_queue", "_admin_timeout_s", "_delete_leaf", "_engine_paused"}
OVERRIDES = {
    EngineScheduler: """_add_request_to_queue abort active_request_ids admin admin_model_info
        enqueue_admin event_loop_overlap get_new_batch_prefill init_parallel_state
        resolve_pending_async stop warm_up_serving_thread""",
    SnapshotCache: "_delete_leaf dec_lock_ref evict match_prefix on_release reset",
    PageStack: "alloc available_size clear free",
    SlotQueue: "free_rows",
    Drama3ServerConfig: "model_post_init stage_factory_kwargs",
    server._Server: "shutdown",
}


def upstream_of(cls):
    """`OmniScheduler` borrows the methods of SGLang's scheduler without inheriting them."""
    return [*cls.__mro__[1:], *([Scheduler] if cls is EngineScheduler else [])]


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def nodes(source):
    return list(ast.walk(ast.parse(source)))


def assigned(source):
    return {
        node.attr
        for node in nodes(source)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


@pytest.mark.parametrize("package", ["sglang", "sglang-omni"])
def test_the_installed_version_is_the_pinned_one(package):
    assert f'"{package}=={version(package)}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("cls", OVERRIDES, ids=lambda cls: cls.__name__)
def test_we_override_what_we_mean_to_and_nothing_else(cls):
    found = {}
    for name, ours in vars(cls).items():
        owner = next((base for base in upstream_of(cls) if name in vars(base)), None)
        if inspect.isfunction(ours) and owner and not name.startswith("__"):
            found[name] = len(parameters(ours)), len(parameters(getattr(owner, name)))
    assert set(found) == set(OVERRIDES[cls].split())
    assert {name for name, (ours, theirs) in found.items() if ours != theirs} == set()


@pytest.mark.parametrize("cls", [EngineScheduler, SnapshotCache, PageStack, server._Server])
def test_our_private_attributes_shadow_none_of_upstreams(cls):
    ours = {name for name in assigned(inspect.getsource(cls)) if name.startswith("_")}
    for base in upstream_of(cls):
        if base.__module__.startswith(("sglang", "uvicorn")):
            assert not ours & (assigned(inspect.getsource(base)) | set(vars(base)))


def test_the_list_of_private_names_is_complete_and_documented():
    source = "\n".join(path.read_text() for path in RUNTIME.rglob("*.py"))
    read = {node.attr for node in nodes(source) if isinstance(node, ast.Attribute)}
    keys = set(re.findall(r'\.get\("(\w+)"', source))
    defined = {node.name for node in nodes(source) if hasattr(node, "decorator_list")}
    overridden = set(" ".join(OVERRIDES.values()).split())
    theirs = (read - assigned(source) - defined) | keys | overridden
    theirs.discard("_replace")  # of a named tuple
    assert {name for name in theirs if re.match("_[a-z]", name)} == PRIVATE_NAMES
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert {name for name in PRIVATE_NAMES | overridden if f"`{name}`" not in page} == set()


def test_pausing_sets_engine_paused():
    scheduler = Harness(ExactEngine()).scheduler
    assert scheduler._engine_paused is False
    scheduler.admin("pause_generation", {"mode": "in_place"})
    assert scheduler._engine_paused is True


def test_sglang_returns_a_retracted_request_through_add_request_to_queue(monkeypatch):
    harness, callers = Harness(ExactEngine(kv_rows=600)), set()
    add = harness.scheduler._add_request_to_queue

    def spy(req, **options):
        callers.add(inspect.currentframe().f_back.f_code.co_name)
        add(req, **options)

    monkeypatch.setattr(harness.scheduler, "_add_request_to_queue", spy)
    harness.run(*(take(voice=n % 3, text=n, frames=200) for n in range(6)))
    assert "update_running_batch" in callers


def test_eviction_returns_snapshots_through_delete_leaf():
    harness = Harness(ExactEngine(kv_rows=200, snapshots=8))
    for voice in range(5):
        harness.run(take(voice))
    assert "self._delete_leaf(" in inspect.getsource(RadixCache.evict)
    assert harness.stats["used_snapshots"] == 2


def test_upstream_names_the_admin_timeout_as_we_read_it():
    assert '"_admin_timeout_s"' in inspect.getsource(OmniScheduler.enqueue_admin)


def test_a_stage_words_a_crash_as_we_expect():
    assert f'f"{client._CRASH}' in inspect.getsource(Stage.handle_scheduler_crash)


def test_the_launcher_looks_up_run_server_when_called_and_we_take_all_of_its_arguments():
    assert "run_server" in inspect.getsource(launcher.launch_server)
    assert parameters(server.run_server)[1:] == parameters(launcher.run_server)[1:]


def test_the_coordinator_takes_our_queue_and_route():
    wanted = {"stream_queue", "target_stage", "should_bypass_admission"}
    assert wanted <= set(parameters(Coordinator.submit_request))
    assert parameters(Coordinator.release_submission) == ["request_id", "future"]


def test_the_vocoder_is_a_stage_scheduler():
    vocoder = VocoderScheduler(None, None, 1, 1)
    assert all(hasattr(vocoder, name) for name in vars(StageScheduler) if name[0] != "_")


def test_the_largest_packet_crosses_between_processes_inline():
    codes = torch.zeros(10, MAX_PACKET_FRAMES, dtype=torch.int32)
    assert stage_io.serialize_inline_stream_chunk(codes, {"due": 1.0, "lead_in": True})


def test_every_file_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", page)) - {"sglang_drama3/"}
    assert len(paths) > 20
    assert {path for path in paths if not (ROOT / "sglang_drama3" / path).exists()} == set()
