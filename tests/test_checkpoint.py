import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import CHECKPOINT, flip_byte

import truejepa
from truejepa.errors import CheckpointError
from truejepa.models.checkpoint import load_checkpoint_file, save_checkpoint_file


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def path(small_run, tmp_path):
    return Path(shutil.copy(small_run / CHECKPOINT, tmp_path))


def test_it_is_an_ordinary_archive_of_plain_types(path):
    assert torch.load(path, weights_only=True)["global_step"] == 12
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_loading_leaves_global_random_state_alone(path):
    before = torch.get_rng_state()
    assert not truejepa.load_model(path).encode({"view": torch.zeros(1, 1, 3, 16, 16)}).requires_grad
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda path: path.unlink(), "No checkpoint"),
        (lambda path: path.write_bytes(b""), "empty or cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: flip_byte(path, 0), "altered"),
        (lambda path: flip_byte(path, path.stat().st_size // 2), "altered"),
        (lambda path: flip_byte(path, -1), "altered"),
        (lambda path: torch.save(torch.load(path), path), "not written by truejepa"),
    ],
)
def test_damage_is_found(cli, run_expecting_error, path, tmp_path, damage, fault):
    damage(path)
    assert fault in run_expecting_error(cli.eval, tmp_path / "eval", f"ckpt_path={path}")
    assert fault in run_expecting_error(cli.train, tmp_path / "run", f"ckpt_path={path}")


@pytest.mark.parametrize("save", [torch.save, save_checkpoint_file])
def test_code_in_a_checkpoint_is_never_run(path, tmp_path, save):
    save({"truejepa": Trap(tmp_path / "sprung")}, path)
    with pytest.raises(CheckpointError):
        truejepa.load_model(path)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_asks_for_an_upgrade(path):
    contents = load_checkpoint_file(path)
    contents["truejepa"]["run"]["format_version"] = 99
    save_checkpoint_file(contents, path)
    with pytest.raises(CheckpointError, match="Upgrade"):
        truejepa.load_model(path)


def test_a_failed_save_keeps_the_checkpoint_before_it(path):
    before = path.read_bytes()
    with pytest.raises(TypeError):
        save_checkpoint_file({"weights": torch.ones(9), "unsavable": (step for step in ())}, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
