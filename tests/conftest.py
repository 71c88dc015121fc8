import pytest

from tests.servers import ROOT, start_server

REFERENCE = ROOT.parent / "shared" / "model"


def _reference(name):
    folder = REFERENCE / name
    if not folder.is_dir():
        pytest.skip(f"needs ../shared/model/{name} beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tiny():
    """The small checkpoint that `golden` was computed from."""
    return _reference("tiny")


@pytest.fixture(scope="session")
def golden():
    """The folder of outside implementations' outputs for `tiny`."""
    return _reference("golden")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A generated checkpoint whose takes end after about 25 frames."""
    from sglang_drama3.synthetic import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"), size="tiny")


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A generated checkpoint whose takes run to their cap."""
    from sglang_drama3.synthetic import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("endless"), "tiny-endless")


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory):
    """`sglang-drama3 serve` on `checkpoint`, with default settings."""
    with start_server(checkpoint, log=tmp_path_factory.mktemp("server") / "server.log") as running:
        yield running
