from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from scipy.ndimage import grey_closing
from scipy.stats import bootstrap, spearmanr
from sklearn.metrics import f1_score, jaccard_score, mean_squared_error

from truejepa import metrics
from truejepa.errors import DataError
from truejepa.markers import fill_markers
from truejepa.metrics.base import WindowMedian
from truejepa.metrics.lpips import STAGES
from truejepa.stats.intervals import compute_ratio_interval

THRESHOLD = 20


def rollouts(seed, windows=5, steps=6):
    """Blobs that come and go. The first window has no true contact."""
    rng = np.random.default_rng(seed)
    reference = rng.uniform(0.3, 0.6, (windows, 3, 6, 7))
    touched = rng.random((2, windows, steps, 1, 6, 7)) < 0.4 * (
        rng.random((2, windows, steps, 1, 1, 1)) < 0.6
    )
    touched[1, 0] = False
    images = reference[:, None] + touched * rng.uniform(-0.3, 0.3, (2, windows, steps, 3, 6, 7))
    images += rng.normal(0, 0.004, images.shape)
    return *torch.tensor(images).float(), torch.tensor(reference).float()


def pressed(*patterns):
    """A window for each pattern, in which # is a frame with contact."""
    frames = torch.tensor([[0.5 * (mark == "#") for mark in pattern] for pattern in patterns])
    return frames[..., None, None, None].expand(-1, -1, 3, 4, 4)


def value(metric, *arguments):
    metric.update(*arguments)
    return metric.compute().item()


@given(seed=st.integers(0, 1000))
def test_each_metric_is_the_mean_of_independent_values_for_its_windows(seed):
    prediction, target, reference = rollouts(seed)
    expected = {
        kind: [] for kind in ("ContactMSE", "MaskIoU", "FalseContactRate", "ContactF1", "ContactSpearman")
    }
    for ours, true, bare in zip(
        *(255 * x.double().numpy() for x in (prediction, target, reference)), strict=True
    ):
        our_energy, true_energy = (np.linalg.norm(x - bare, axis=1) for x in (ours, true))
        our_mask, true_mask = our_energy > THRESHOLD, true_energy > THRESHOLD
        expected["FalseContactRate"].append(our_mask[~true_mask].mean())
        if true_mask.any():
            pixels = (x.transpose(0, 2, 3, 1)[true_mask] for x in (true, ours))
            expected["ContactMSE"].append(mean_squared_error(*pixels))
            expected["MaskIoU"].append(jaccard_score(true_mask.ravel(), our_mask.ravel()))
            expected["ContactF1"].append(f1_score(true_mask.any(axis=(1, 2)), our_mask.any(axis=(1, 2))))
            expected["ContactSpearman"].append(
                spearmanr(true_energy.mean((1, 2)), our_energy.mean((1, 2)))[0]
            )
    for kind, values in expected.items():
        metric = getattr(metrics, kind)(THRESHOLD)
        metric.update(prediction[:2], target[:2], reference[:2])
        assert value(metric, prediction[2:], target[2:], reference[2:]) == pytest.approx(
            np.mean(values), rel=1e-4, abs=1e-9
        )


def test_without_true_contact_nothing_flatters():
    prediction, target, reference = (x[:1] for x in rollouts(0))
    for kind in (
        metrics.ContactMSE,
        metrics.MaskIoU,
        metrics.ContactF1,
        metrics.ContactSpearman,
        metrics.OnsetRecall,
    ):
        assert np.isnan(value(kind(THRESHOLD), target, target, reference))
        assert np.isnan(value(kind(THRESHOLD), prediction, target, reference))


def test_tied_ranks_match_scipy_and_a_flat_prediction_scores_zero():
    true, ours, bare = pressed("..##.#"), pressed(".###.."), torch.zeros(1, 3, 4, 4)
    expected = spearmanr(true.mean((2, 3, 4))[0], ours.mean((2, 3, 4))[0])[0]
    assert value(metrics.ContactSpearman(THRESHOLD), ours, true, bare) == pytest.approx(expected)
    assert value(metrics.ContactSpearman(THRESHOLD), pressed("######"), true, bare) == 0


def test_only_real_onsets_count_and_a_miss_costs_the_horizon():
    true = pressed("####", "..##", ".###", "...#", "....", "....")
    ours = pressed("####", "...#", ".#..", "....", ".#..", "....")
    images = ours, true, torch.zeros(6, 3, 4, 4)
    error = metrics.OnsetError(THRESHOLD, rate=20)
    assert value(error, *images) == pytest.approx(50 * (1 + 0 + 4) / 3)
    assert error.sample_size() == 3
    assert value(metrics.OnsetRecall(THRESHOLD), *images) == pytest.approx(2 / 3)
    assert value(metrics.OnsetFalseAlarms(THRESHOLD), *images) == 0.5
    assert np.isnan(value(metrics.OnsetError(THRESHOLD, rate=20), *(x[:1] for x in images)))


def test_the_onset_error_is_undefined_until_an_onset_is_foreseen():
    error, true, bare = (
        metrics.OnsetError(THRESHOLD, rate=10, episodes=8),
        pressed("..##"),
        torch.zeros(1, 3, 4, 4),
    )
    for episode in range(7):
        assert np.isnan(value(error, pressed("...."), true, bare, torch.tensor([episode])))
    assert error.interval() is None
    assert value(error, true, true, bare, torch.tensor([7])) == pytest.approx(7 * 400 / 8)
    assert error.interval() is not None


def test_marker_motion_is_not_an_onset():
    gel = torch.full((3, 48, 48), 0.5)
    is_marker = torch.arange(48) % 8 // 2 == 2
    gel[:, is_marker[:, None] & is_marker] = 0.1
    sheared = gel.roll(2, dims=2)
    indented = sheared.clone()
    indented[0, 10:20, 10:20] += 0.3
    true = torch.stack([gel, sheared, sheared, indented])[None]
    early = torch.stack([gel, gel, indented, indented])[None]
    assert value(metrics.OnsetError(THRESHOLD, rate=10), early, true, gel[None]) == 100
    assert value(metrics.ContactF1(THRESHOLD), early, true, gel[None]) == pytest.approx(2 / 3)
    assert np.isnan(value(metrics.OnsetRecall(THRESHOLD), true[:, :3], true[:, :3], gel[None]))
    assert value(metrics.OnsetFalseAlarms(THRESHOLD), true[:, :3], true[:, :3], gel[None]) == 0
    fading = torch.stack([sheared + 0.22 * (indented - sheared), indented])[None]
    assert np.isnan(value(metrics.OnsetRecall(THRESHOLD), fading, fading, gel[None]))


def test_a_thin_dark_imprint_on_a_gel_without_markers_is_contact():
    true = torch.full((1, 2, 3, 48, 48), 0.5)
    true[:, 1, :, 20] = 0.1
    assert value(metrics.OnsetRecall(THRESHOLD), true, true, true[:, 0]) == 1


@pytest.mark.parametrize(("width", "kernel_size"), [(16, 3), (64, 7), (224, 23)])
def test_filling_markers_is_a_morphological_closing(width, kernel_size):
    image = np.random.default_rng(0).integers(0, 256, (3, 40, width), np.uint8)
    expected = grey_closing(image, size=(1, kernel_size, kernel_size))
    np.testing.assert_array_equal(fill_markers(image), expected)
    np.testing.assert_array_equal(fill_markers(torch.tensor(image).float()), expected)


@given(values=st.lists(st.integers(0, 8), min_size=1, max_size=30))
def test_the_median_from_a_histogram(values):
    found = value(WindowMedian(1, 8), torch.tensor([*values, np.nan]), torch.zeros(len(values) + 1).long())
    assert found == np.quantile(values, 0.5, method="higher")


def test_images_of_the_wrong_shape_are_refused():
    prediction, target, reference = rollouts(0)
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\)"):
        metrics.MaskIoU(THRESHOLD).update(prediction, target, reference[:, None])


def test_intervals_of_a_mean_and_a_ratio_match_scipy():
    above, below = np.random.default_rng(0).uniform(1, 3, (2, 30))
    options = {"method": "percentile", "rng": np.random.default_rng(1)}
    sums = [np.stack([np.ones(30), values], axis=1) for values in (above, below)]
    mean = metrics.EpisodeMean(30)
    mean.update(torch.tensor(above), torch.arange(30))
    expected = bootstrap((above,), np.mean, **options).confidence_interval
    assert mean.interval() == pytest.approx(expected, rel=0.01)
    expected = bootstrap((above, below), lambda a, b, axis: a.mean(axis) / b.mean(axis), **options)
    assert compute_ratio_interval(*sums) == pytest.approx(expected.confidence_interval, rel=0.015)


def test_lpips_gives_the_published_values(public_data, vgg_weights):
    def image(name):
        pixels = np.array(Image.open(public_data / "lpips_examples" / f"ex_{name}.png").convert("RGB"))
        return torch.tensor(pixels).permute(2, 0, 1)[None, None] / 255

    lpips = metrics.LPIPS(vgg_weights)
    for name, expected in {"p0": 0.568613, "p1": 0.421664, "ref": 0}.items():
        assert lpips(image(name), image("ref")).item() == pytest.approx(expected, abs=1e-5)


def test_a_broken_download_is_a_short_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=RuntimeError("peer closed")))
    with pytest.raises(DataError, match="could not be downloaded"):
        metrics.LPIPS()


def test_lpips_refuses_any_other_weights(tmp_path):
    with pytest.raises(DataError, match="is missing"):
        metrics.LPIPS(tmp_path)
    names = [f"features.{index}.{part}" for stage in STAGES for index in stage for part in ("weight", "bias")]
    save_file({name: torch.randn(4) for name in names}, tmp_path / "model.safetensors")
    with pytest.raises(DataError, match="other weights"):
        metrics.LPIPS(tmp_path)
