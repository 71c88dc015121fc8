import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from sglang_drama3.errors import BackendError, RequestError
from sglang_drama3.voices import files
from sglang_drama3.voices.encoder import ClipEncoder, codec_id
from sglang_drama3.voices.settings import VoiceSettings
from sglang_drama3.voices.store import VoiceStore
from tests.script.scripted import ScriptedBackend

# Never regenerate this: it stands for the files that users already have.
FORMAT_1 = Path(__file__).parent / "format_1"
CHECKSUMMED = Path(__file__).parent / "format_1_checksummed"


def decode(data, field):
    if data.startswith(b"bad"):
        raise RequestError(field, "is not audio")
    return np.frombuffer(data, np.int16) / np.float32(32768)


def audio(seed):
    return np.random.default_rng(seed).integers(-9999, 9999, 5000, np.int16).tobytes()


def make_encoder(codec="codec-a", **options):
    backend = ScriptedBackend(SimpleNamespace(config=None, take_rows=None), [])
    return ClipEncoder(backend, decode, codec, **options), backend


def open_store(path, codec="codec-a", **settings):
    encoder, backend = make_encoder(codec)
    return VoiceStore(VoiceSettings(store_dir=str(path / "store"), **settings), encoder), backend


async def names(store):
    return [voice.name for voice in await store.list()]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "clips"
    path.mkdir()
    (path / "Anna.wav").write_bytes(audio(1))
    (path / "Anna.txt").write_bytes("It’s\r\nAnna.\r\n".encode("utf-16"))
    return path


async def test_a_voice_is_encoded_once_and_survives_a_restart(tmp_path):
    store, backend = open_store(tmp_path)
    info, replaced = await store.upload(" Zoë 安 ", audio(0), "Hello.", {"consent": "yes"})
    voice = await store.get("ZOE\u0308 安", "voice")
    assert (info.name, replaced, voice.text, backend.encoded) == ("Zoë 安", False, "Hello.", 1)
    restarted, backend = open_store(tmp_path)
    assert await restarted.list() == [info]
    assert np.array_equal((await restarted.get("zoë 安", "voice")).codes, voice.codes)
    assert backend.encoded == 0


async def test_servers_on_one_store_see_replacement_and_deletion(tmp_path):
    (one, _), (other, _) = open_store(tmp_path), open_store(tmp_path)
    await one.upload("anna", audio(0), "Old.", {})
    old = await other.get("anna", "voice")
    assert (await one.upload("ANNA", audio(1), "Old.", {}))[1]
    assert not np.array_equal((await other.get("anna", "voice")).codes, old.codes)
    assert (await one.delete("Anna"), await one.delete("Anna")) == (True, False)
    assert (await other.get("anna", "voice"), await other.list()) == (None, [])


async def test_another_codec_encodes_the_voice_again_once(tmp_path):
    store, _ = open_store(tmp_path)
    await store.upload("anna", audio(0), "Hello.", {})
    codes = (await store.get("anna", "voice")).codes
    (path,) = (tmp_path / "store").iterdir()
    stored = path.read_bytes()
    for encodings in (1, 0):
        store, backend = open_store(tmp_path, "codec-b")
        voices = await asyncio.gather(*[store.get("anna", "voice") for _ in range(3)])
        assert backend.encoded == encodings
        # The stand-in's codes are a hash of the samples, so these were stored exactly.
        assert all(np.array_equal(voice.codes, codes) for voice in voices)
    assert path.read_bytes() == stored


async def test_format_1_still_opens(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "store")
    store, backend = open_store(tmp_path)
    details = {"consent": "given", "file_size": 4140}
    assert await store.list() == [files.VoiceInfo("Zoë", "Ça va?", True, 1798761600, details)]
    voice = await store.get("zoë", "voice")
    assert (voice.codes.tolist(), backend.encoded) == ([[n] for n in range(10)], 0)
    (path,) = (tmp_path / "store").iterdir()
    assert files.read_samples(path).tolist() == list(range(-1024, 1024))


async def test_a_file_with_a_checksum_still_opens_and_is_checked(tmp_path):
    shutil.copytree(CHECKSUMMED, tmp_path / "store")
    store, _ = open_store(tmp_path)
    voice = await store.get("ben", "voice")
    assert (voice.text, voice.codes.tolist()) == ("Hello.", [[n, n + 1] for n in range(10)])
    (path,) = (tmp_path / "store").iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(files.VoiceFileError, match=path.name):
            files.read_voice(path)


async def test_damage_that_parses_is_named_once_and_harms_no_other_voice(tmp_path, caplog):
    store, _ = open_store(tmp_path)
    await store.upload("anna", audio(0), "Hello.", {})
    (path,) = (tmp_path / "store").iterdir()
    await store.upload("ben", audio(1), "Hello.", {})
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"Hello.", b"Jello."))
    with pytest.raises(RequestError, match=f"{path.name} is damaged"):
        await store.get("anna", "voice")
    assert await names(store) == await names(store) == ["ben"]
    assert caplog.text.count(str(path)) == 1
    path.unlink()
    path.write_bytes(whole)
    assert await names(store) == ["anna", "ben"]


async def test_a_file_under_another_voices_name_is_not_that_voice(tmp_path):
    store, _ = open_store(tmp_path)
    await store.upload("anna", audio(0), "Hello.", {})
    (anna,) = (tmp_path / "store").iterdir()
    shutil.copy(next(FORMAT_1.iterdir()), anna)
    with pytest.raises(RequestError, match="damaged"):
        await store.get("anna", "voice")


async def test_damaged_codes_of_a_folder_voice_are_made_again(tmp_path, folder):
    codes = (await open_store(tmp_path, dir=str(folder))[0].get("anna", "voice")).codes
    (path,) = (tmp_path / "store" / "cache").iterdir()
    whole = path.read_bytes()
    unchecked = whole[:-32]  # as release 0.1 wrote it
    for content, encodings in (unchecked, 0), (whole[:-36] + b"\7\7\0\0" + whole[-32:], 1):
        path.write_bytes(content)
        store, backend = open_store(tmp_path, dir=str(folder))
        assert np.array_equal((await store.get("anna", "voice")).codes, codes)
        assert backend.encoded == encodings
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert files.read_codes(path) is None


async def test_a_folders_legacy_transcript_is_pointed_out_or_read_as_set(tmp_path, folder, caplog):
    (folder / "Anna.txt").write_bytes("It’s late".encode("mac-roman"))
    (voice,) = await open_store(tmp_path, dir=str(folder))[0].list()
    assert f"was read as {voice.assumed_encoding}" in caplog.text
    (voice,) = await open_store(tmp_path, dir=str(folder), encoding="mac-roman")[0].list()
    assert (voice.transcript, voice.assumed_encoding) == ("It’s late", None)


async def test_damaged_and_newer_files_harm_no_other_voice(tmp_path):
    store, _ = open_store(tmp_path)
    paths = []
    for name in ("torn", "newer", "good"):
        await store.upload(name, audio(0), "Hello.", {})
        paths += set((tmp_path / "store").iterdir()) - set(paths)
    paths[0].write_bytes(paths[0].read_bytes()[:300])
    save_file({"other": np.zeros(1)}, paths[1], {"format": "2", "voice": json.dumps({})})
    assert await names(store) == ["good"]
    for name, problem in [("torn", "damaged"), ("newer", "format 2")]:
        with pytest.raises(RequestError, match=problem):
            await store.get(name, "voice")
        assert await store.delete(name)


async def test_a_kill_during_upload_keeps_the_old_voice(tmp_path):
    store, _ = open_store(tmp_path)
    await store.upload("anna", audio(0), "Old.", {})
    (path,) = (tmp_path / "store").iterdir()
    # Passing the limit on file size kills the writer in the middle of its write.
    writer = (
        "import resource, signal, sys, pathlib, dataclasses, numpy\n"
        "from sglang_drama3.voices import files\n"
        "path = pathlib.Path(sys.argv[1])\n"
        "voice = dataclasses.replace(files.read_voice(path), codec='other')\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "files.write_voice(path, voice, numpy.ones(9999, 'int16'))"
    )
    assert subprocess.run([sys.executable, "-c", writer, path]).returncode == -signal.SIGXFSZ
    (partial,) = set(path.parent.iterdir()) - {path}
    os.utime(partial, (0, 0))
    restarted, backend = open_store(tmp_path)
    assert ((await restarted.get("anna", "voice")).text, backend.encoded) == ("Old.", 0)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "name", ["", " ", "..", "a/b", "a\\b", "a\0", "\ud800", "Default", "n" * 300]
)
async def test_bad_names(tmp_path, name):
    store, _ = open_store(tmp_path)
    with pytest.raises(RequestError, match="name"):
        await store.upload(name, audio(0), "Hello.", {})
    assert (await store.get(name, "voice"), await store.delete(name)) == (None, False)


async def test_bad_uploads_store_nothing(tmp_path):
    store, backend = open_store(tmp_path)
    for data, transcript, field in [
        (b"bad!", "Hello.", "audio_sample"),
        (audio(0), " ", "ref_text"),
        (audio(0), "<speaker:1> Hi", "ref_text"),
    ]:
        with pytest.raises(RequestError, match=field):
            await store.upload("anna", data, transcript, {})
    assert (await store.list(), backend.encoded) == ([], 0)
    (tmp_path / "store").write_text("a file where the folder should be")
    with pytest.raises(BackendError, match="cannot be written"):
        await store.upload("anna", audio(0), "Hello.", {})


async def test_the_limit_holds_for_uploads_made_together(tmp_path):
    store, _ = open_store(tmp_path, max_uploaded=2)
    uploads = [store.upload(f"v{n}", audio(n), "Hello.", {}) for n in range(5)]
    results = await asyncio.gather(*uploads, return_exceptions=True)
    assert sum(isinstance(result, RequestError) for result in results) == 3
    assert (await store.upload((await names(store))[0], audio(9), "Again.", {}))[1]


async def test_folder_voices_are_read_only_and_encoded_once(tmp_path, folder):
    before = sorted(folder.iterdir())
    for encodings in (1, 0):
        store, backend = open_store(tmp_path, dir=str(folder))
        voices = await asyncio.gather(*[store.get("anna", "voice") for _ in range(3)])
        assert ({voice.text for voice in voices}, backend.encoded) == ({"It’s Anna."}, encodings)
    assert [(voice.name, voice.uploaded) for voice in await store.list()] == [("Anna", False)]
    for change in (store.delete("anna"), store.upload("ANNA", audio(2), "Hello.", {})):
        with pytest.raises(RequestError, match="read-only"):
            await change
    assert sorted(folder.iterdir()) == before


async def test_the_folder_may_change_while_serving(tmp_path, folder):
    store, _ = open_store(tmp_path, dir=str(folder))
    old = await store.get("anna", "voice")
    (folder / "Anna.wav").write_bytes(audio(2))
    assert not np.array_equal((await store.get("anna", "voice")).codes, old.codes)
    (folder / "ben.mp3").write_bytes(b"bad!")
    assert await names(store) == ["Anna"]
    with pytest.raises(RequestError, match=r"put its words in ben\.txt"):
        await store.get("ben", "voice")
    (folder / "ben.txt").write_text("Ben.")
    with pytest.raises(RequestError, match=r"ben\.mp3: is not audio"):
        await store.get("ben", "voice")
    assert await names(store) == ["Anna"]
    (folder / "ben.mp3").write_bytes(audio(3))
    assert (await names(store), await store.list(uploaded_only=True)) == (["Anna", "ben"], [])
    (folder / "Anna.wav").unlink()
    assert await store.get("anna", "voice") is None


async def test_invisible_marks_do_not_hide_a_transcripts_tag(tmp_path, folder):
    (folder / "Anna.txt").write_bytes("\u200b<|speaker:1|>An\xadna\u200c.".encode())
    store, _ = open_store(tmp_path, dir=str(folder))
    assert (await store.get("anna", "voice")).text == "<|speaker:1|>Anna\u200c."


async def test_names_may_hold_joiners(tmp_path, folder):
    uploaded, in_folder = "علی\u200cرضا", "گل\u200cناز"
    for path in list(folder.iterdir()):
        path.rename(path.with_stem(in_folder))
    store, _ = open_store(tmp_path, dir=str(folder))
    await store.upload(uploaded, audio(0), "Hello.", {})
    assert await names(store) == [uploaded, in_folder]


def test_a_clip_named_default_is_pointed_out(tmp_path, folder, caplog):
    (folder / "Anna.wav").rename(folder / "Default.wav")
    open_store(tmp_path, dir=str(folder))
    assert "Default.wav is used only if api.default_voice" in caplog.text


def test_a_missing_folder_stops_start_up(tmp_path):
    with pytest.raises(NotADirectoryError, match="nowhere"):
        open_store(tmp_path, dir=str(tmp_path / "nowhere"))


async def test_the_cache_goes_by_content_and_is_bounded():
    encoder, backend = make_encoder(max_clips=2)
    for seed, encoded in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        await encoder.encode(await encoder.load(audio(seed), "audio"))
        assert backend.encoded == encoded
    assert await encoder.key(audio(0)) != await make_encoder("codec-b")[0].key(audio(0))


async def test_a_caller_who_leaves_does_not_fail_the_others():
    encoder, backend = make_encoder()
    clip = await encoder.load(audio(0), "audio")
    leaving, staying = (asyncio.create_task(encoder.encode(clip)) for _ in range(2))
    await asyncio.sleep(0)
    leaving.cancel()
    assert ((await staying).shape, backend.encoded) == ((10, 3), 1)


def test_the_codec_id_follows_content_not_place(checkpoint, tmp_path):
    import torch

    shutil.copy(checkpoint / "codec.pth", tmp_path)
    assert codec_id(tmp_path) == codec_id(checkpoint)
    weights, ids = {"weight": torch.zeros(1 << 21)}, set()
    for value in (0, 1):
        weights["weight"][20_000] = value
        torch.save(weights, tmp_path / "codec.pth")
        ids.add(codec_id(tmp_path))
    assert len(ids) == 2
