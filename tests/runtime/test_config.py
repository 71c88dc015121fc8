"""The config class, presets, placement and registration."""

import subprocess
import sys

import pytest
from sglang_omni.config.runtime import resolve_stage_factory_args
from sglang_omni.models.registry import PIPELINE_CONFIG_REGISTRY
from sglang_omni.pipeline.mp_runner import build_stage_groups
from sglang_omni.pipeline.runtime_config import prepare_pipeline_runtime

from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.launchers.command import load_config
from sglang_drama3.runtime.launchers.placement import placed
from sglang_drama3.runtime.launchers.register import register
from tests.servers import ROOT

PRESETS = ROOT / "server_configs"
GIB = 1 << 30


def factory_args(config, stage):
    return resolve_stage_factory_args(config.stage_named(stage), config)


def test_the_preset_equals_the_defaults():
    assert (
        load_config(PRESETS / "drama3.yaml", []).model_dump() == load_config(None, []).model_dump()
    )


@pytest.mark.parametrize(
    ("preset", "flags", "processes"),
    [
        ("drama3.yaml", "", [[("tts_engine", 0), ("vocoder", 0)]]),
        ("drama3.yaml", "--vocoder.process vocoder", [[("tts_engine", 0)], [("vocoder", 0)]]),
        ("drama3_split.yaml", "", [[("tts_engine", 0)], [("vocoder", 0)]]),
        ("drama3_split.yaml", "--vocoder.gpu 1", [[("tts_engine", 0)], [("vocoder", 1)]]),
    ],
)
def test_upstream_plans_the_processes_on_gpus(preset, flags, processes):
    config = placed(load_config(PRESETS / preset, flags.split()), gpus=2)
    prep = prepare_pipeline_runtime(config)
    try:
        groups = build_stage_groups(
            config,
            stages_cfg=prep.stages_cfg,
            endpoints=prep.endpoints,
            placement_plan=prep.placement_plan,
            process_plan=prep.process_plan,
        )
    finally:
        prep.runtime_dir.close()
    assert [[(s.stage_name, s.gpu_id) for s in group.specs] for group in groups] == processes
    shares_a_gpu = processes[-1][-1][1] == 0
    assert bool(factory_args(config, "tts_engine")["vocoder_streams"]) == shares_a_gpu


def test_dotted_flags_reach_the_factories():
    flags = """--tts_engine.engine.max_running_requests 64 --tts_engine.engine.cuda_graph_max_bs 32
        --tts_engine.engine.disable_radix_cache true --tts_engine.factory.reserved_bytes 9GiB
        --tts_engine.factory.chunks.first_frames 3 --tts_engine.factory.admission.max_hold_ms 7
        --api.max_requests 5"""
    config = load_config(None, flags.split())
    engine = factory_args(config, "tts_engine")
    assert engine["server_args_overrides"] == {
        "max_running_requests": 64,
        "cuda_graph_max_bs": 32,
        "disable_radix_cache": True,
    }
    assert engine["reserved_bytes"] == 9 * GIB and config.api.max_requests == 5
    assert (engine["chunks"].first_frames, engine["admission"].max_hold_ms) == (3, 7)
    assert factory_args(config, "vocoder")["max_streams"] == 72


@pytest.mark.parametrize(
    ("flag", "value", "named"),
    [
        ("--tts_engine.engine.enable_torch_compile", "true", "enable_torch_compile"),
        ("--tts_engine.engine.kv_cache_bytes", "2GiB", "kv_cache_bytes"),
        ("--tts_engine.engine.no_such_key", "1", "no_such_key"),
        ("--tts_engine.engine.quantization", "awq", "quantization"),
        ("--tts_engine.factory.state_dtype", "int8", "state_dtype"),
        ("--tts_engine.factory.chunks.spend", "2", "spend"),
        ("--vocoder.factory.max_batch_size", "8", "max_batch_size"),
        ("--vocoder.gpu_memory_fraction", "0.1", "reserved_bytes"),
        ("--processes.pipeline.num_replicas", "2", "router"),
        ("--device", "tpu", "device"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(flag, value, named):
    with pytest.raises(ValueError, match=named):
        load_config(None, [flag, value])


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 1), ("auto", 0)])
def test_on_the_cpu_no_stage_has_a_gpu(checkpoint, device, gpus):
    config = placed(Drama3ServerConfig(model_path=str(checkpoint), device=device), gpus)
    assert [stage.gpu for stage in config.stages] == [None, None]


@pytest.mark.parametrize(
    ("flags", "gpus", "message"),
    [
        ("", 0, "no GPU is visible"),
        ("--vocoder.process vocoder --vocoder.gpu 1", 1, "vocoder.gpu is 1"),
    ],
)
def test_a_machine_that_cannot_serve_is_refused_before_the_download(flags, gpus, message):
    with pytest.raises(ValueError, match=message):
        placed(load_config(None, flags.split()), gpus)


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_registration_keeps_both_classes_reachable(monkeypatch, disabled):
    built_in = PIPELINE_CONFIG_REGISTRY.get_config_cls_by_name("Drama3PipelineConfig")
    monkeypatch.setattr(PIPELINE_CONFIG_REGISTRY, "configs", {"FishOmniModel": built_in})
    monkeypatch.setenv("SGLANG_DRAMA3_DISABLE", disabled)
    register()
    register()
    chosen = PIPELINE_CONFIG_REGISTRY.get_config("FishOmniModel")
    assert chosen is (built_in if disabled == "1" else Drama3ServerConfig)
    for config_cls in (built_in, Drama3ServerConfig):
        assert PIPELINE_CONFIG_REGISTRY.get_config_cls_by_name(config_cls.__name__) is config_cls


def run_python(code, *options):
    subprocess.run([sys.executable, *options, "-c", code], cwd=ROOT, check=True)


def test_the_pth_file_imports_next_to_nothing():
    line = (ROOT / "sglang_drama3/runtime/sglang_drama3.pth").read_text().strip()
    added = "{name.partition('.')[0] for name in set(sys.modules) - before}"
    run_python(
        f"import sys; before = set(sys.modules); {line}; assert {added} == {{'sglang_drama3'}}",
        "-S",
    )


def test_the_hook_fires_once_after_the_module_has_loaded():
    run_python(
        "import sys; from sglang_drama3.runtime.hook import when_imported; seen = []\n"
        "when_imported('colorsys', lambda: seen.append(sys.modules['colorsys'].ONE_THIRD))\n"
        "assert not seen; import colorsys, importlib; importlib.reload(colorsys)\n"
        "assert seen == [1 / 3]"
    )


def test_the_config_needs_no_torch():
    run_python(
        "import sys; from sglang_drama3.runtime.config import Drama3ServerConfig\n"
        "Drama3ServerConfig(); assert 'torch' not in sys.modules"
    )
