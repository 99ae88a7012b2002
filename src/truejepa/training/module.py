"""The LightningModule that trains a world model."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from truejepa.data.state_axes import StateMapping
from truejepa.data.windows import Batch, WindowShape
from truejepa.losses.base import Decoded, Objective, Outputs
from truejepa.metrics import (
    Affine,
    ContactMSE,
    LatentRms,
    LatentStdInput,
    LatentStdMean,
    LatentStdPooled,
    LinearProbe,
    MaskIoU,
    SkillVsIdentity,
)
from truejepa.metrics.base import WindowMean
from truejepa.metrics.contact import ContactStatistics
from truejepa.metrics.latents import LatentMetric
from truejepa.models.world_model import WorldModel
from truejepa.stats.sampling import derive_seed
from truejepa.training.augmentation import Augmentation
from truejepa.training.fused_step import FusedStep
from truejepa.training.optimizer import OptimizerSettings
from truejepa.training.targets import TargetEncoder


class ScheduleSegment(NamedTuple):
    """One fit within a longer run, which continues that run's learning rate schedule and random draws."""

    first_step: int
    total_steps: int


class StepNoise(NamedTuple):
    """Every random draw of a step besides its batch. It depends on the seed and the step alone."""

    augmentation: Tensor | None
    terms: dict[str, Any]


class WorldModelModule(LightningModule):
    fused_step: FusedStep | None = None
    """If set, `training_step` also runs the backward pass and the update, and Lightning skips its own."""

    def __init__(
        self,
        model: WorldModel,
        objective: Objective,
        window: WindowShape,
        optimizer: OptimizerSettings,
        augmentation: Augmentation,
        seed: int,
        segment: ScheduleSegment | None = None,
        target_encoder: TargetEncoder | None = None,
    ) -> None:
        super().__init__()
        self.target_encoder = target_encoder
        if target_encoder:
            target_encoder.setup(model.encoder)
        self.model, self.objective, self.augmentation = model, objective, augmentation
        self.window, self.optimizer_settings, self.seed, self.segment = window, optimizer, seed, segment
        # DDP waits for the gradient of every weight that may have one.
        model.predictor.requires_grad_(objective.needs_predictions)
        if model.head:
            model.head.requires_grad_(objective.trains_head)
        if model.decoder:
            model.decoder.train_only(objective.decodes)
        self.encode: Callable[..., Tensor] = model.encoder.forward
        # Curves need no intervals, so validation counts all windows as one episode.
        width = model.architecture.latent_dim
        self.fitted_probe: Affine | None = None
        self.scores = nn.ModuleDict(
            {
                "latent_std_mean": LatentStdMean(width),
                "latent_rms": LatentRms(),
                "latent_std_input": LatentStdInput(model.encoder.num_tokens, width),
                "latent_std_pooled": LatentStdPooled(width),
                "skill_vs_identity": SkillVsIdentity(1),
            }
            | ({"contact_mse": WindowMean(1), "mask_iou": WindowMean(1)} if model.predicts_touch else {})
        )

    @property
    def step(self) -> int:
        return self.global_step + (self.segment.first_step if self.segment else 0)

    @property
    def _schedule(self) -> ScheduleSegment:
        return self.segment or ScheduleSegment(0, self.trainer.max_steps)

    def _get_draw_index(self, batch_idx: int) -> int:
        """Numbers the batches of a run, of which one step may accumulate several."""
        batch_count = self.trainer.accumulate_grad_batches
        return self.step * batch_count + batch_idx % batch_count

    def setup(self, stage: str) -> None:
        self.state_mapping: StateMapping = self.trainer.datamodule.state_mapping  # type: ignore[attr-defined]
        if self.state_mapping:
            self.probe = LinearProbe(self.model.architecture.latent_dim, self.state_mapping.target_dim)
            self.scores["state_probe_r2"] = self.state_mapping.build_r2_metric(1)

    def compile_encoder(self) -> None:
        """For training steps only: validation batches vary in size, and each size would compile again."""
        self.encode = torch.compile(self.model.encoder.forward, dynamic=False)

    def forward(self, batch: Batch, noise_seed: int | None = None) -> Outputs:
        tokens, actions = self.encode(batch.streams, batch.references), batch.actions
        target_tokens = self.target_encoder(batch) if self.target_encoder else tokens
        near = slice(self.window.history + self.window.steps_read)
        latents = self.model.to_latents(tokens[:, near])
        targets = self.model.to_latents(target_tokens[:, near]) if self.target_encoder else latents
        predicted = self._predict(latents, batch) if self.objective.needs_predictions else None
        return Outputs(
            pooled=tokens.mean(dim=2),
            predicted=predicted,
            target=targets[:, 1:],
            target_tokens=target_tokens,
            actions=None if actions is None else self.model.standardize_actions(actions),
            noise_seed=noise_seed,
            decoded=self._decode(predicted, latents, batch) if self.objective.decodes else {},
        )

    def on_train_start(self) -> None:
        # A run that is extended has restored the rate at which its shorter schedule ended.
        lr_factor = self.optimizer_settings.compute_lr_factor(self.step, self._schedule.total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * lr_factor

    def sample_noise(self, batch: Batch, draw_index: int) -> StepNoise:
        augmentation, noise_seed = None, derive_seed(self.seed, draw_index, 1)
        if self.augmentation.is_enabled:
            # Drawn for the global batch, so that the number of ranks changes nothing.
            world_size, seed = self.trainer.world_size, [self.seed, draw_index, 2]
            draws = self.augmentation.sample_noise(self.model.spec, world_size * len(batch.episode), seed)
            augmentation = draws[self.global_rank :: world_size].to(self.device, non_blocking=True)
        return StepNoise(augmentation, self.objective.sample_noise(noise_seed, self.device))

    def compute_losses(
        self, batch: Batch, noise: StepNoise, noise_seed: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum and each term. Without `noise_seed`, it is a function of tensors alone."""
        if noise.augmentation is not None:
            batch = self.augmentation.apply(batch, self.model.spec, noise.augmentation)
        return self.objective(self(batch, noise_seed), batch, noise.terms)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        draw_index = self._get_draw_index(batch_idx)
        noise = self.sample_noise(batch, draw_index)
        if self.fused_step:
            loss, terms = self.fused_step(batch, noise)
        else:
            loss, terms = self.compute_losses(batch, noise, derive_seed(self.seed, draw_index, 1))
        return {"loss": loss, "terms": {name: value.detach() for name, value in terms.items()}}

    def optimizer_zero_grad(self, *arguments: Any) -> None:
        if not self.fused_step:
            super().optimizer_zero_grad(*arguments)

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        if not self.fused_step:
            loss.backward()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        if self.fused_step:
            optimizer_closure()
        else:
            optimizer.step(closure=optimizer_closure)
        if self.target_encoder:
            self.target_encoder.update(self.model.encoder)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """With true state, the first loader fits the probe and the second is scored."""
        is_fitting = batch.state is not None and dataloader_idx == 0
        if batch.state is not None and not is_fitting and batch_idx == 0:
            self.fitted_probe = _compute_metric(self.probe)
        if not len(batch.episode):
            return
        with torch.autocast(self.device.type, enabled=False):
            tokens = self.model.encoder(batch.streams, batch.references)
            if is_fitting:
                assert batch.state is not None
                self.probe.update(
                    tokens[:, 0].mean(dim=1), self.state_mapping.compute_targets(batch.state[:, 0])
                )
            else:
                self._score(tokens, batch)

    def on_validation_epoch_end(self) -> None:
        self.log_dict(
            {f"val/{name}": _compute_metric(metric).item() for name, metric in self.scores.items()},
            logger=False,
            sync_dist=True,
        )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        in_bfloat16 = self.trainer.precision == "bf16-mixed"
        first_step, total_steps = self._schedule
        optimizer, schedule = self.optimizer_settings.build(self, total_steps, in_bfloat16, first_step)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning refuses to clip for a fused optimiser because of loss scaling, which bfloat16 never uses.
        if limit := self.trainer.gradient_clip_val:
            is_by_value = self.trainer.gradient_clip_algorithm == "value"
            (nn.utils.clip_grad_value_ if is_by_value else nn.utils.clip_grad_norm_)(self.parameters(), limit)

    def _predict(self, latents: Tensor, batch: Batch) -> Tensor:
        """Each step of the history predicts the next. Beyond the history the rollout is autoregressive."""
        history, extra_steps, plan = self.window.history, self.window.horizon - 1, batch.plan
        predicted = self.model.predict(latents[:, :history], None if plan is None else plan[:, :history])
        if not extra_steps:
            return predicted
        context = torch.cat([latents[:, :history], predicted[:, -1:]], dim=1)
        predicted = torch.cat([predicted, self.model.rollout(context, plan, extra_steps)], dim=1)
        return predicted.take_along_dim(batch.step[:, 1 : latents.shape[1], None, None] - 1, dim=1)

    def _decode(self, predicted: Tensor | None, latents: Tensor, batch: Batch) -> dict[str, Decoded]:
        model, last, shape = self.model, self.window.history - 1, self.model.architecture.decoder
        assert predicted is not None
        assert shape is not None
        future, start = predicted[:, last:], latents[:, last : last + 1]
        if shape.detach:
            future, start = future.detach(), start.detach()
        images = model.decode_latents(
            future, start, batch.get_clips(self.objective.decodes, last), batch.references
        )
        decoded = {
            name: Decoded(images[name] / 255, truth / 255)
            for name, truth in batch.get_frames(images, slice(last + 1, latents.shape[1])).items()
        }
        for name in images.keys() & batch.references.keys():
            decoded[name].reference = batch.references[name] / 255
            decoded[name].threshold = model.spec.thresholds[name] / 255
            decoded[name].is_trusted = batch.has_trusted_references
        return decoded

    def _score(self, tokens: Tensor, batch: Batch) -> None:
        scores: Any = self.scores
        episode, first = torch.zeros_like(batch.episode), tokens[:, 0]
        predicted, target, start = self.model.roll_out_window(tokens, batch.actions)
        scores.skill_vs_identity.update(predicted, target, start, episode)
        if self.model.predicts_touch:
            history, spec = self.window.history, self.model.spec
            images = self.model.decode_latents(
                predicted, start, batch.get_clips(spec.tactile, history - 1), batch.references
            )
            truth = batch.get_frames(spec.tactile, slice(history, None))
            statistics = ContactStatistics.from_streams(images, truth, batch.references, spec.thresholds)
            assert batch.has_trusted_references is not None
            for name, kind in ("contact_mse", ContactMSE), ("mask_iou", MaskIoU):
                values = kind.compute_per_window(statistics)
                getattr(scores, name).update(values.where(batch.has_trusted_references, torch.nan), episode)
        for metric in scores.values():
            if isinstance(metric, LatentMetric):
                metric.update(first, episode)
        if self.fitted_probe and batch.state is not None:
            targets = self.state_mapping.compute_targets(batch.state[:, 0])
            scores.state_probe_r2.update(self.fitted_probe(first.mean(dim=1)), targets, episode)


def _compute_metric(metric: Any) -> Any:
    with warnings.catch_warnings():
        # A rank whose slice of a small validation set is empty has had no update, which is valid.
        warnings.filterwarnings("ignore", "The ``compute`` method")
        value = metric.compute()
    metric.reset()
    return value
