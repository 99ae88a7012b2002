"""The supervised check: whether a state axis can be read from the model's inputs at all.

The network is trained on true state, for evaluation alone. It shares nothing with the world model.
"""

import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truejepa.data.state_axes import StateMapping
from truejepa.data.windows import Windows
from truejepa.evaluation.base import EvaluationContext, EvaluationResults, measured
from truejepa.metrics import StateProbeR2
from truejepa.progress import track
from truejepa.report import STATE_AXIS, SUPERVISED, THRESHOLDS

MAX_IMAGE_SIZE = 64
MAX_FIT_WINDOWS, MAX_HELD_OUT_WINDOWS = 16384, 1024
MAX_CACHED_VALUES = 2**28
BATCH_SIZE, EPOCHS, MAX_STEPS = 32, 8, 1500
STEPS_BETWEEN_SCORES = 100
LEARNING_RATE = 5e-3
KEYPOINT_COUNT, HIDDEN_DIM = 16, 128
# Training stops once every axis is this far above the threshold, since more could not change the verdict.
EARLY_STOPPING_MARGIN = 0.2

Inputs = dict[str, Tensor]


class KeypointEncoder(nn.Module):
    """Images `(B, C, H, W)` to soft-argmax keypoints and mean features, `(B, output_dim)`.

    Keypoints give positions and orientations, which a pooled network learns poorly. The mean features
    give what has no position, such as a colour or a contact force.
    """

    output_dim = 2 * KEYPOINT_COUNT + 32

    def __init__(self, channels: int, image_size: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        # The strides bring images of up to 64 pixels to heat maps of at most 16 × 16.
        strides = [2, 2 if image_size > 32 else 1, 1]
        for inputs, outputs, stride in zip((channels, 16, 32), (16, 32, 32), strides, strict=True):
            convolution = nn.Conv2d(inputs, outputs, 2 * stride + 1, stride, padding=stride)
            self.features.extend([convolution, nn.GroupNorm(4, outputs), nn.ReLU()])
        self.heat_maps = nn.Conv2d(32, KEYPOINT_COUNT, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        logits = self.heat_maps(features)
        axes = (torch.linspace(-1, 1, size, device=images.device) for size in logits.shape[2:])
        keypoints = logits.flatten(2).softmax(dim=2) @ torch.cartesian_prod(*axes)
        return torch.cat([keypoints.flatten(1), features.mean(dim=(2, 3))], dim=1)


class SupervisedNetwork(nn.Module):
    """All input streams to `target_dim` standardised targets. `sample` gives their shapes and scales."""

    def __init__(self, sample: Mapping[str, Tensor], target_dim: int) -> None:
        super().__init__()
        self.scales: dict[str, tuple[Tensor, Tensor]] = {}
        self.encoders, feature_dim = nn.ModuleList(), 0
        for name, values in sample.items():
            variance, mean = torch.var_mean(values.float(), dim=0, correction=0)
            is_image = values.ndim == 4
            std = (variance.mean() if is_image else variance).sqrt()
            self.scales[name] = mean, torch.where(std > 0, std, 1)
            self.encoders.append(
                KeypointEncoder(values.shape[1], max(values.shape[2:])) if is_image else nn.Identity()
            )
            feature_dim += KeypointEncoder.output_dim if is_image else values.shape[1]
        self.head = nn.Sequential(
            nn.Linear(feature_dim, HIDDEN_DIM),
            nn.GELU(),
            nn.Linear(HIDDEN_DIM, HIDDEN_DIM),
            nn.GELU(),
            nn.Linear(HIDDEN_DIM, target_dim),
        )

    def forward(self, inputs: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        features = [
            encoder((inputs[name][rows] - mean) / std)
            for encoder, (name, (mean, std)) in zip(self.encoders, self.scales.items(), strict=True)
        ]
        return self.head(torch.cat(features, dim=1))


def run_supervised_check(
    context: EvaluationContext, results: EvaluationResults, axis_names: Sequence[str]
) -> None:
    """Add the control `supervised` to each of `axis_names` in `breakdowns.state_axis`."""
    assert results.probe
    started, device = time.perf_counter(), context.model.device
    # Each axis is learned as it is probed, but only these axes enter the loss.
    mapping = StateMapping([axis for axis in results.probe.mapping.axes if axis.name in axis_names])
    inputs, targets, _ = _load_examples(context.windows(context.fit), MAX_FIT_WINDOWS, mapping, device)
    held_out_inputs, held_out_targets, episodes = _load_examples(
        context.windows(context.held_out), MAX_HELD_OUT_WINDOWS, mapping, device
    )
    variance, mean = torch.var_mean(targets, dim=0, correction=0)
    std = torch.cat([variance[s].sum().sqrt().expand(s.stop - s.start) for s in mapping.target_slices])
    targets = ((targets - mean) / torch.where(std > 0, std, 1)).float()

    rng = np.random.default_rng(0)
    sample_rows = torch.from_numpy(rng.permutation(len(targets))[:512]).to(device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sample = {name: values[sample_rows] for name, values in inputs.items()}
        network = SupervisedNetwork(sample, mapping.target_dim).to(device)
    step_count = min(MAX_STEPS, math.ceil(EPOCHS * len(targets) / BATCH_SIZE))
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / step_count, 1, 2 * (1 - step / step_count))
    )
    best: dict[str, StateProbeR2] = {}
    for step in track(range(1, step_count + 1), "Checking whether the inputs show the state", step_count):
        rows = torch.from_numpy(rng.integers(len(targets), size=BATCH_SIZE)).to(device)
        optimizer.zero_grad()
        # An L1 loss keeps axes that hold only noise from dominating the gradient.
        F.smooth_l1_loss(network(inputs, rows), targets[rows], beta=0.1).backward()
        optimizer.step()
        schedule.step()
        if step % STEPS_BETWEEN_SCORES and step < step_count:
            continue
        with torch.no_grad():
            batches = torch.arange(len(episodes), device=device).split(8 * BATCH_SIZE)
            predicted = torch.cat([network(held_out_inputs, batch) for batch in batches]) * std + mean
        for index, axis in enumerate(mapping.axes):
            r2 = mapping.build_r2_metric(len(context.held_out), [index]).to(device)
            r2.update(predicted, held_out_targets, episodes)
            if axis.name not in best or r2.compute() > best[axis.name].compute():
                best[axis.name] = r2
        if all(r2.compute() >= THRESHOLDS.min_r2 + EARLY_STOPPING_MARGIN for r2 in best.values()):
            break
    notes = f"The best held-out R² of a supervised keypoint network within {step} steps. It is a lower bound."
    for name, r2 in best.items():
        record = measured(r2, "diagnostic", time.perf_counter() - started, notes, "the axis is constant")
        results.add(SUPERVISED, "state_probe_r2", record, (STATE_AXIS, name))


def _load_examples(
    windows: Windows, limit: int, mapping: StateMapping, device: torch.device
) -> tuple[Inputs, Tensor, Tensor]:
    """Inputs by stream, targets `(n, K)` and episode indices `(n,)`, all on `device`."""
    spec = windows.shards.spec
    values_per_frame = sum(
        math.prod(min(size, MAX_IMAGE_SIZE) if stream.is_image else size for size in stream.shape)
        for stream in spec.streams.values()
    )
    batches = windows.batched(min(limit, MAX_CACHED_VALUES // (values_per_frame * windows.shape.num_frames)))
    inputs: dict[str, list[Tensor]] = {name: [] for name in spec.streams}
    targets, episodes = [], []
    for indices in track(batches, "Loading frames for the supervised check", len(batches)):
        batch = windows.gather(indices).to(device)
        for name, clips in batch.clips(spec.streams, 0).items():
            is_image = spec.streams[name].is_image
            inputs[name].append(
                _prepare_images(clips, batch.references.get(name)) if is_image else clips.flatten(1)
            )
        assert batch.state is not None
        targets.append(mapping.compute_targets(batch.state[:, 0]))
        episodes.append(batch.episode)
    return {name: torch.cat(parts) for name, parts in inputs.items()}, torch.cat(targets), torch.cat(episodes)


def _prepare_images(clips: Tensor, references: Tensor | None) -> Tensor:
    """Clips `(B, F, 3, H, W)` as int16 `(B, 3F, H', W')`. Touch is taken relative to its reference."""
    images = clips.float() if references is None else clips.float() - references[:, None]
    size = [min(side, MAX_IMAGE_SIZE) for side in images.shape[-2:]]
    return F.adaptive_avg_pool2d(images.flatten(1, 2), (size[0], size[1])).round().short()
