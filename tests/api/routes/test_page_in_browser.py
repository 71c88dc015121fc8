"""The page, used as a person would in Chromium."""

import io
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from tests.api.helpers import sine, sound_file
from tests.api.scripted import FRAME, RATE, tone, wait_until

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

MARKUP = """<img src=x onerror="document.title='x'"> it's $HOME \\n `id`"""
# Keeps what the page hands to the loudspeaker.
SPY = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) {
  played.push(...Array.from(this.buffer.getChannelData(0), (value) => value * 32768));
  start.call(this, at);
};
"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=microphone)


@pytest.fixture
def tab(browser):
    """Fails its test on a script's error, or if the page breaks its own security policy."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        tab, faults = context.new_page(), []
        tab.set_default_timeout(60_000)
        tab.add_init_script(SPY)
        tab.on("pageerror", faults.append)
        tab.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield tab
    assert not faults


@pytest.fixture
def studio(start, tab):
    """A scripted server with the voice anna, open in `tab`."""
    server = start()
    fields = {"name": "anna", "consent": "yes", "ref_text": "I am Anna."}
    server.client.post("/v1/audio/voices", data=fields, files={"audio_sample": sound_file()})
    tab.goto(server.url)
    expect(button(tab, "Listen to anna")).to_be_visible()
    return server


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def take(tab, number, state="done"):
    card = tab.get_by_role("listitem", name=f"Take {number}")
    expect(card).to_have_attribute("data-state", state)
    return card


def speak(tab, text):
    tab.get_by_label("Text", exact=True).fill(text)
    return sent(tab, button(tab, "Speak").click)


def sent(tab, action):
    """The JSON that an action posts."""
    with tab.expect_request(lambda request: request.method == "POST") as posted:
        action()
    return posted.value.post_data_json


def alert(within):
    return within.get_by_role("alert").filter(has_text=re.compile("."))


def stored(server):
    voices = server.client.get("/v1/audio/voices").json()["uploaded_voices"]
    return {voice["name"]: voice for voice in voices}


def test_a_line_is_heard_while_it_streams_and_can_be_downloaded(studio, tab):
    studio.backend.script.hold_at = 8
    tab.get_by_label("Voice", exact=True).select_option("anna")
    assert speak(tab, "Hello there.")["voice"] == "anna"
    card = take(tab, 1, "streaming")
    expect(card).to_contain_text(re.compile(r"First audio in \d+ ms"))
    wait_until(lambda: tab.evaluate("played.length") == 8 * FRAME)
    studio.backend.script.hold_at = None
    expect(button(card, "Play")).to_be_visible()
    assert np.array_equal(tab.evaluate("played"), tone(24))
    inked = "(c) => c.getContext('2d').getImageData(0, c.height / 3, c.width, 1).data.some(Boolean)"
    assert card.get_by_role("slider").evaluate(inked)

    with tab.expect_download() as download:
        button(card, "Download").click()
    samples, rate = soundfile.read(download.value.path(), dtype="int16")
    assert rate == RATE
    assert np.array_equal(samples, tone(24))
    expect(tab.get_by_text("its audio is noise")).to_be_hidden()


def test_stopping_frees_the_server(studio, tab):
    studio.backend.script.hold_at = 8
    speak(tab, "Hello there.")
    expect(take(tab, 1, "streaming")).to_contain_text("First audio")
    button(tab.locator("#composer"), "Stop").click()
    expect(take(tab, 1, "stopped")).to_contain_text("Stopped before the end.")
    wait_until(lambda: studio.backend.running == 0)


def test_a_script_is_cast_by_name(studio, tab):
    tab.get_by_label("Script").check()
    script = "SFX: Rain\nBEN (softly): Is it 12:30?\nI say: 1.\n\nANNA (V.O.): Yes.\nben: Good."
    request = speak(tab, script)
    assert request["input"] == (
        "<|speaker:0|> [softly] Is it 12:30?\nI say: 1.\n<|speaker:1|> Yes.\n<|speaker:0|> Good."
    )
    assert request["references"] == [{"voice": "anna", "speaker": 1}]
    expect(take(tab, 1)).to_contain_text("ANNA: Yes.")
    tab.get_by_label("BEN", exact=True).select_option("anna")
    assert len(sent(tab, button(tab, "Speak").click)["references"]) == 2
    take(tab, 2)


def test_retake_and_infill(studio, tab):
    speak(tab, "It comes on Monday night.")
    first = take(tab, 1)
    button(first, "Retake").click()
    first.get_by_label("Note to the actor").fill("slower")
    (previous,) = sent(tab, button(first, "Speak again").click)["previous_takes"]
    outcome = studio.client.get(f"/v1/audio/speech/{previous['id']}").json()
    assert outcome["chunks"][0]["text"] == "It comes on Monday night."
    second = take(tab, 2)
    expect(second).to_contain_text("retake of 1: slower")
    assert first.bounding_box()["y"] == second.bounding_box()["y"]

    button(second, "Replace words").click()
    second.get_by_label("The text as it should be").fill("It comes on Friday night.")
    seconds = 24 * FRAME / RATE
    guess = [float(second.get_by_label(end).input_value()) for end in ("From, s", "To, s")]
    assert guess == pytest.approx([seconds * 12 / 26, seconds * 19 / 26], abs=0.01)
    wave = second.get_by_role("slider")
    width = wave.bounding_box()["width"]
    ends = {
        "source_position": {"x": width / 4, "y": 9},
        "target_position": {"x": width / 2, "y": 9},
    }
    wave.drag_to(wave, **ends)
    request = sent(tab, button(second, "Replace").click)
    span = request["prefix_seconds"], request["suffix_seconds"]
    assert span == pytest.approx((seconds / 4, seconds / 2), abs=0.02)
    expect(take(tab, 3)).to_contain_text("It comes on Friday night.")
    expect(take(tab, 3)).to_contain_text("2.0 s")  # 18 frames kept, and 24 new

    button(second, "Replace words").click()
    second.get_by_label("To, s").fill("0")
    button(second, "Replace").click()
    expect(alert(take(tab, 4, "failed"))).to_contain_text("span's end is before the span's start")


def test_voices_are_added_in_three_ways_heard_and_deleted(studio, tab):
    dialog = tab.get_by_role("dialog", name="Add a voice")

    def begin(source, name):
        button(tab, "Add a voice").click()
        dialog.get_by_label(source, exact=True).check()
        dialog.get_by_label("Name").fill(name)
        dialog.get_by_label("The words it says").fill(f"I am {name}.")

    def save(name):
        button(dialog, "Save").click()
        expect(dialog).to_be_hidden()
        expect(tab.get_by_label("Voice", exact=True)).to_have_value(name)
        assert stored(studio)[name]["ref_text"] == f"I am {name}."

    def choose(data):
        clip = {"name": "clip.wav", "mimeType": "audio/wav", "buffer": data}
        dialog.get_by_label("A clip of one speaker").set_input_files(clip)

    begin("Upload", "ben")
    dialog.get_by_label("The speaker agrees").check()
    choose(b"not audio")
    button(dialog, "Save").click()
    expect(alert(dialog)).to_contain_text("The clip")
    choose(sound_file(sine(pitch=110)))
    save("ben")

    begin("Record", "cy")
    dialog.get_by_label("The speaker agrees").check()
    button(dialog, "Start recording").click()
    expect(button(dialog, "Stop recording")).to_be_visible()
    tab.wait_for_timeout(2500)  # the stand-in microphone beeps once a second
    button(dialog, "Stop recording").click()
    save("cy")

    begin("Describe", "di")
    dialog.get_by_label("How it sounds").fill(MARKUP)
    assert sent(tab, button(dialog, "Try a voice").click)["voice_description"] == MARKUP
    save("di")
    assert len(studio.backend.takes) == 1  # what was heard is what is kept
    expect(tab.locator("#voices")).to_contain_text(MARKUP)

    assert sent(tab, button(tab, "Listen to ben").click)["voice"] == "ben"
    for answer, names in (
        ("Keep it", {"anna", "ben", "cy", "di"}),
        ("Delete", {"anna", "cy", "di"}),
    ):
        button(tab, "Delete ben").click()
        button(tab.get_by_role("dialog"), answer).click()
        expect(tab.locator("#voices li")).to_have_count(len(names))
        assert stored(studio).keys() == names


def test_errors_are_told_in_plain_words(studio, tab):
    speak(tab, "Hi <|im_end|>")
    expect(alert(take(tab, 1, "failed"))).to_have_text(
        "The text must not contain the control token <|im_end|>."
    )
    studio.backend.script.fail_at = 8
    speak(tab, "Hello.")
    expect(alert(take(tab, 2, "failed"))).to_contain_text("the vocoder died")
    tab.context.set_offline(True)
    speak(tab, "Hello.")
    expect(alert(take(tab, 3, "failed"))).to_contain_text("cannot be reached")


def test_the_key_is_asked_for_and_copied_requests_run(start, tab, tmp_path):
    server = start(api_key="open-sesame")
    tab.goto(server.url)
    dialog = tab.get_by_role("dialog", name="API key")
    dialog.get_by_label("Key", exact=True).fill("wröng ключ")
    button(dialog, "Continue").click()
    expect(alert(dialog)).to_contain_text("did not accept")
    dialog.get_by_label("Key", exact=True).fill("open-sesame")
    button(dialog, "Continue").click()
    expect(tab.locator("header")).to_contain_text("scripted")
    tab.reload()
    expect(tab.locator("header")).to_contain_text("scripted")

    tab.get_by_text("Settings").click()
    tab.get_by_label("Seed").fill(str(2**63 - 1))
    tab.get_by_label("Render each turn apart").check()
    speak(tab, MARKUP)
    expect(take(tab, 1)).to_contain_text(MARKUP)
    assert tab.locator("img").count() == 1
    button(take(tab, 1), "Code").click()
    environment = os.environ | {"SGLANG_DRAMA3_API_KEY": "open-sesame"}
    for language, program in (("curl", "bash"), ("Python", sys.executable)):
        tab.get_by_label(language, exact=True).check()
        button(tab, "Copy").click()
        expect(tab.get_by_text("Copied.")).to_be_visible()
        code = tab.evaluate("navigator.clipboard.readText()")
        assert "open-sesame" not in code
        subprocess.run([program, "-c", code], cwd=tmp_path, env=environment, check=True)
        samples, _ = soundfile.read(io.BytesIO((tmp_path / "take.wav").read_bytes()), dtype="int16")
        (tmp_path / "take.wav").unlink()
        assert np.array_equal(samples, tone(24))
    first, *copies = server.backend.takes
    assert len(copies) == 2
    for copy in copies:
        assert copy.sampling == first.sampling
        assert np.array_equal(copy.prompt.rows, first.prompt.rows)


@pytest.mark.parametrize("prefix", ["/tts/", "/tts"])
def test_behind_a_path_prefix(start, tab, prefix):
    server = start(root_path="/tts")

    def proxy(route):
        path = route.request.url.removeprefix(server.url)
        if path.startswith("/tts"):
            route.continue_(url=server.url + (path.removeprefix("/tts") or "/"))
        else:
            route.abort()

    tab.route("**", proxy)
    tab.goto(server.url + prefix)
    expect(tab.locator("header")).to_contain_text("scripted")
    speak(tab, "Hello.")
    button(take(tab, 1), "Code").click()
    expect(tab.locator("pre")).to_contain_text(f"{server.url}/tts/v1/audio/speech")


def test_by_keyboard_at_a_phones_width(studio, tab):
    def go_to(target):
        for _ in range(40):
            if target.evaluate("(target) => target === document.activeElement"):
                return
            tab.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {target}")

    tab.set_viewport_size({"width": 320, "height": 640})
    go_to(tab.get_by_label("Text", exact=True))
    tab.keyboard.press("Control+A")
    tab.keyboard.insert_text("o" * 80)
    tab.keyboard.press("Control+A")
    go_to(button(tab, "<slow>"))
    tab.keyboard.press("Enter")
    request = sent(tab, lambda: tab.keyboard.press("Control+Enter"))
    assert request["input"] == f"<slow>{'o' * 80}</slow>"
    go_to(button(take(tab, 1), "Retake"))
    tab.keyboard.press("Enter")
    tab.keyboard.insert_text("louder")
    studio.backend.script.hold_at = 4
    assert sent(tab, lambda: tab.keyboard.press("Enter"))["instructions"] == "louder"
    tab.keyboard.press("Escape")
    take(tab, 2, "stopped")
    button(take(tab, 1), "Replace words").click()
    tab.get_by_text("Settings").click()
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


def test_the_demo_says_that_it_is_noise(start, tab, monkeypatch):
    monkeypatch.setattr("tests.api.scripted.MODEL_NAME", "demo-noise")
    tab.goto(start().url)
    expect(tab.get_by_text("its audio is noise")).to_be_visible()


def test_a_real_server_speaks(server, tab):
    tab.goto(server.url)
    speak(tab, "Hello there.")
    expect(take(tab, 1)).to_contain_text("First audio")
