"""`hf://` addresses. Only the download is a mock, so the Hub's own client parses and filters."""

from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from test_import_layouts import attempt, imported, take, takes, write_aloha, write_lerobot_v2


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Links the files that were requested from `tmp_path/repository`, as the Hugging Face cache does."""

    def link_files(repository, *, repo_type, revision, allow_patterns):
        if (repository, repo_type) != ("lab/touch", "dataset"):
            raise ConnectionError("no such data set")
        root, snapshot = tmp_path / "repository", tmp_path / "snapshot"
        files = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / file).symlink_to(root / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock := Mock(side_effect=link_files))
    monkeypatch.chdir(tmp_path)
    return mock


@pytest.mark.parametrize("address", ["hf://lab/touch", "hf://datasets/lab/touch/"])
def test_an_address_without_a_type_is_a_data_set(tmp_path, download, address):
    write_lerobot_v2(tmp_path / "repository", takes())
    assert len(imported(address, dest=tmp_path / "data")) == 3


@pytest.mark.parametrize(
    ("suffix", "revision", "directory"),
    [
        ("@v2.1/day", "v2.1", "day"),
        ("@refs/pr/1/day/", "refs/pr/1", "day"),
        ("@fix%2Fcolours/day", "fix/colours", "day"),
        ("/split=train/day@2", None, "split=train/day@2"),
        ("/day[1]/episode_000.hdf5", None, "day[1]"),
    ],
)
def test_the_revision_and_the_path_are_parsed_as_the_hub_does(
    tmp_path, download, suffix, revision, directory
):
    write_aloha(tmp_path / "repository" / directory, [take()])
    write_aloha(tmp_path / "repository/day1", takes())
    assert len(imported(f"hf://lab/touch{suffix}", dest=tmp_path / "data")) == 1
    assert download.call_args.kwargs["revision"] == revision
    assert not (tmp_path / "snapshot/day1").exists()


@pytest.mark.parametrize(
    ("address", "expected", "call_count"),
    [
        ("lab/touch", "write hf://lab/touch", 0),
        ("hf://lab", "hf://OWNER/NAME", 0),
        ("hf://lab/touch/../..", "hf://OWNER/NAME", 0),
        ("hf://models/lab/touch", "hf://OWNER/NAME", 0),
        ("hf://lab/typo", "Cannot download hf://lab/typo (no such data set)", 1),
        ("hf://lab/touch/typo", "lab/touch has no typo", 1),
    ],
)
def test_a_wrong_address_is_explained(download, address, expected, call_count):
    assert (expected in attempt(address, "data").stderr, download.call_count) == (True, call_count)
