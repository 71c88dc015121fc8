"""Finds the checkpoint: a local folder, or a Hugging Face repository that is fetched once."""

import argparse
import shutil
import sys
from pathlib import Path

from sglang_drama3.codec.config import WEIGHTS_FILE
from sglang_drama3.errors import CheckpointError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.preflight import refuse_int4

DEFAULT_MODEL = "fishaudio/drama-3"
EXPECTED_REVISION = "78e5ab79e49aa9a25abe8799eff2c4d73a1c3216"
_FIRST_REVISION, _FIRST_REVISION_SHARDS = "e0a9218a", 8
_FILES = ["*.json", "*.safetensors", WEIGHTS_FILE]


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-path",
        default=DEFAULT_MODEL,
        help="a folder, or a hub id[@revision] (default: %(default)s)",
    )


def resolve(model_path: str | Path) -> Path:
    """Returns the folder of `model_path`: a folder, or a hub id with an optional `@revision`.

    Access, the config and the free disk space are checked before any weights are fetched.
    """
    refuse_int4(model_path)
    folder = Path(model_path).expanduser()
    if folder.is_dir():
        _warn_of_revision(str(model_path), folder.resolve())
        return folder.resolve()
    repository, _, revision = str(model_path).partition("@")
    if folder.exists() or repository.count("/") != 1 or repository.startswith(("/", ".", "~")):
        raise CheckpointError(
            f"{model_path} is neither a folder nor a hub id such as {DEFAULT_MODEL}[@revision]"
        )
    return _download(repository, revision or None)


def _download(repository: str, revision: str | None) -> Path:
    import httpx
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        snapshot = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
        ModelConfig.load(snapshot)
        _warn_of_revision(repository, snapshot)
        # The folder is named for its commit, which holds still should the branch move meanwhile.
        _announce(repository, snapshot)
        return Path(snapshot_download(repository, revision=snapshot.name, allow_patterns=_FILES))
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"no access to {repository}: accept its licence at "
            f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repository} is no folder here, and the hub shows no such repository; if it is "
            "private, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repository} has no revision {revision!r}") from error
    except errors.LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{repository} is not in the local cache, and the hub is out of reach or refuses "
            "this token; download it elsewhere and pass the folder as --model-path"
        ) from error
    except (httpx.HTTPError, OSError) as error:
        raise CheckpointError(f"cannot download {repository}: {error}") from error


def _warn_of_revision(source: str, folder: Path) -> None:
    """The hub's cache names a folder for its commit. A copy shows only how it is sharded."""
    if folder.name == EXPECTED_REVISION:
        return
    stalls = f"the first revision, {_FIRST_REVISION}, whose takes stall or fall silent far more"
    if folder.name.startswith(_FIRST_REVISION):
        finding = f"is {stalls}"
    elif len(list(folder.glob("*.safetensors"))) == _FIRST_REVISION_SHARDS:
        finding = f"has {_FIRST_REVISION_SHARDS} shards, as has {stalls}"
    elif source.lower() == DEFAULT_MODEL and folder.parent.name == "snapshots":
        finding = f"is at revision {folder.name[:8]}, which this release does not know"
    else:
        return
    print(
        f"Warning: {source} {finding}. We expect --model-path {DEFAULT_MODEL}@{EXPECTED_REVISION}",
        file=sys.stderr,
        flush=True,
    )


def _announce(repository: str, snapshot: Path) -> None:
    """Says how much is left to fetch, and refuses if the disk cannot hold it."""
    from huggingface_hub import errors, snapshot_download

    try:
        files = snapshot_download(
            repository, revision=snapshot.name, allow_patterns=_FILES, dry_run=True
        )
    except errors.DryRunError:
        return  # offline: the cache has to do
    needed = sum(file.file_size or 0 for file in files if file.will_download)
    free = shutil.disk_usage(snapshot).free
    if needed > free:
        raise CheckpointError(
            f"{repository} needs {needed / 1e9:.1f} GB more, but {snapshot.parents[2]} has "
            f"{free / 1e9:.1f} GB free; set HF_HOME to a folder on a larger disk"
        )
    if needed:
        print(f"Downloading {needed / 1e9:.1f} GB of {repository}", file=sys.stderr, flush=True)
