"""The presets and the pages that describe them."""

import re
import tomllib

import pytest

from sglang_drama3.cli import presets
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.runtime.config import Drama3ServerConfig
from sglang_drama3.runtime.launchers.command import load_config
from sglang_drama3.synthetic.sizes import SIZES, model_config
from tests.servers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_manual_lists_exactly_the_settings_of_the_stages():
    text = (ROOT / "docs/deployment.md").read_text()
    documented = set(re.findall(r"^\| `(\w+\.(?:engine|factory)\.\w+)` \|", text, re.MULTILINE))
    assert documented == {
        f"{stage.name}.{group}.{name}"
        for stage in Drama3ServerConfig().stages
        for group in ("engine", "factory")
        for name in getattr(getattr(stage, group, None), "supported", ())
    }


@pytest.mark.slow
def test_the_seed_tts_preset_has_the_default_stages():
    preset = load_config(presets.find("drama3_seedtts"), [])
    assert preset.stages == load_config(presets.find("drama3"), []).stages


@pytest.mark.slow
def test_the_b300_preset_fits_its_card():
    stage = load_config(presets.find("drama3_b300"), []).stage_named("tts_engine")
    full, config = SIZES["full"], ModelConfig.parse(model_config(SIZES["full"]))
    attention_layers, net = sum(config.full_attention), config.deltanet
    row = (attention_layers + full.shared_tower_layers + 9) * 2 * 2 * full.head_dim * 2
    state = (full.layers - attention_layers) * net.value_heads * net.key_dim * net.value_dim * 2
    states = stage.engine.max_running_requests + stage.factory.snapshots
    used = 39.6e9 + states * state + stage.engine.max_total_tokens * row
    assert 0.6 < used / 288e9 < 0.85


def test_the_rust_routers_workers_are_alike_and_one_owns_the_voices():
    profile = tomllib.loads((presets.FOLDER / "router_rust.toml").read_text())
    first, second = profile["workers"]
    assert first["service_profiles"] == second["service_profiles"]
    assert first["base_url"] != second["base_url"]
    assert profile["router"]["voice_owner_worker_id"] == first["worker_id"]
