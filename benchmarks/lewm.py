"""stable-worldmodel's LeWM at our shapes, for `peer.call`.

It gets every benefit of the doubt: a fused optimiser, no Lightning loop, and no time on the clock for data.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import seconds, train_in_process
from stable_worldmodel.wm.lewm import LeWM
from stable_worldmodel.wm.lewm.module import MLP, Embedder, Predictor
from stable_worldmodel.wm.loss import SIGReg
from torch import Tensor, nn
from transformers import ViTConfig, ViTModel

from truejepa.data.datamodule import DataSettings, EpisodeDataModule
from truejepa.data.windows import Windows, WindowShape
from truejepa.metrics import LinearProbe, StateProbeR2
from truejepa.models.checkpoint import Checkpoint
from truejepa.report import THRESHOLDS
from truejepa.training.hardware import choose_device
from truejepa.training.optimizer import OptimizerSettings

DEVICE = choose_device("auto")
HISTORY, PREDICTOR_DEPTH, DIRECTIONS = 3, 2, 1024
# A timing ends with a wait for the GPU, which the peer should not pay at every step.
STEPS_PER_TIMING = 5 if DEVICE.type == "cuda" else 1
RACE_WINDOWS, RACE_VALIDATIONS = 32, 10


class Learner:
    """A LeWM with the encoder shape and the precision of one of our runs."""

    def __init__(self, ours: Checkpoint, *, projectors: bool, bfloat16_residuals: bool = True) -> None:
        shape, self.in_bfloat16 = ours.run.architecture, ours.training.precision == "bf16-mixed"
        width, heads = shape.latent_dim, shape.num_heads
        vit = ViTConfig(
            hidden_size=width,
            num_hidden_layers=shape.depth,
            num_attention_heads=heads,
            intermediate_size=4 * width,
            image_size=ours.run.spec.streams["view"].shape[-1],
            patch_size=shape.patch_size,
        )
        # Its blocks spend 6·D² weights on conditioning. With an MLP of width D they match ours at 12·D².
        predictor = Predictor(
            num_frames=HISTORY,
            depth=PREDICTOR_DEPTH,
            heads=heads,
            dim_head=width // heads,
            mlp_dim=width,
            input_dim=width,
            hidden_dim=width,
        )
        self.model = LeWM(
            ViTModel(vit, add_pooling_layer=False),
            predictor,
            Embedder(input_dim=2, emb_dim=width, mlp_scale=2),
            *(MLP(width, 4 * width, norm_fn=nn.BatchNorm1d) for _ in range(2 * projectors)),
        ).to(DEVICE)
        if self.in_bfloat16 and bfloat16_residuals:
            # Like our encoder, its blocks then pass bfloat16 to each other.
            self.model.encoder.embeddings.register_forward_hook(
                lambda _, __, tokens: tokens.bfloat16() if self.model.training else tokens
            )
        self.sigreg = SIGReg(num_proj=DIRECTIONS).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def step(self, pixels: Tensor, actions: Tensor, sigreg_weight: float = 0.09) -> None:
        self.optimizer.zero_grad()
        self.compute_loss(pixels, actions, sigreg_weight).backward()
        self.optimizer.step()

    def compute_loss(self, pixels: Tensor, actions: Tensor, sigreg_weight: float) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.in_bfloat16):
            encoded = self.model.encode({"pixels": pixels, "action": actions})
            latents = encoded["emb"]
            error = self.model.predict(latents[:, :-1], encoded["act_emb"]) - latents[:, 1:]
            return error.square().mean() + sigreg_weight * self.sigreg(latents.transpose(0, 1))

    def readouts(self, pixels: Tensor) -> Tensor:
        """`(3, B, D)`: the latent that it predicts, its class token, and the mean of its patches."""
        tokens = self.model.encoder(pixels).last_hidden_state
        return torch.stack([self.model.projector(tokens[:, 0]), tokens[:, 0], tokens[:, 1:].mean(dim=1)])


def throughput(checkpoint: str, duration: float) -> dict[str, float]:
    """On the work of a run of `experiment=bench`, which has no projector MLPs."""
    ours = Checkpoint(Path(checkpoint))
    learner, inputs = Learner(ours, projectors=False), create_batch(ours)
    return {
        "frames_per_second": measure_frame_rate(learner, inputs, duration),
        "parameters": sum(parameter.numel() for parameter in learner.model.parameters()),
    }


def measure_on_gpu(run_directory: str, overrides: list[str], variant: str) -> Iterator[Any]:
    """A case of gpu.py. `variant` is `shipped`, `bfloat16`, or a mode of `torch.compile` on top of that."""
    checkpoint = train_in_process(Path(run_directory), [*overrides, "trainer.max_steps=0", "evaluator=[]"])
    # The peer keeps PyTorch's default choice of convolutions.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = False, True
    learner = Learner(checkpoint, projectors=False, bfloat16_residuals=variant != "shipped")
    if variant not in ("shipped", "bfloat16"):
        learner.compute_loss = torch.compile(learner.compute_loss, mode=variant, dynamic=False)
        for _ in range(3):
            learner.step(*create_batch(checkpoint))
    torch.cuda.empty_cache()
    yield None
    yield {"frames_per_second": measure_frame_rate(learner, create_batch(checkpoint), duration=2)}


def create_batch(checkpoint: Checkpoint) -> tuple[Tensor, Tensor]:
    batch_size, image_shape = (
        checkpoint.run.config["data"]["batch_size"],
        checkpoint.run.spec.streams["view"].shape,
    )
    pixels = torch.randn(batch_size, HISTORY + 1, *image_shape, device=DEVICE)
    return pixels, torch.rand(batch_size, HISTORY, 2, device=DEVICE)


def measure_frame_rate(learner: Learner, inputs: tuple[Tensor, Tensor], duration: float) -> float:
    def take_steps() -> None:
        for _ in range(STEPS_PER_TIMING):
            learner.step(*inputs)

    return STEPS_PER_TIMING * inputs[0].shape[:2].numel() / seconds(take_steps, duration)


def sigreg_seconds(shapes: list[list[int]]) -> list[float]:
    """Forward and backward, for latents of each shape `(B, T, D)`."""
    sigreg = SIGReg(num_proj=DIRECTIONS).to(DEVICE)
    latents = [torch.randn(t, b, d, device=DEVICE, requires_grad=True) for b, t, d in shapes]
    return [seconds(lambda each=each: sigreg(each).backward()) for each in latents]


def race(
    checkpoint: str, lr: float, sigreg_weight: float, projectors: bool, duration: float, seed: int
) -> list[Any]:
    """Seconds of training and validation R², with the data, input scales and probe of one of our runs."""
    ours, rng = Checkpoint(Path(checkpoint)), np.random.default_rng(seed)
    scales, width = ours.build_model().to(DEVICE), ours.run.architecture.latent_dim
    settings = DataSettings.model_validate(ours.run.config["data"])
    data = EpisodeDataModule(settings, seed, THRESHOLDS.min_fit_windows_per_dim * width)
    train = Windows(data.shards, data.split.train, WindowShape(history=HISTORY, horizon=1), with_state=False)
    torch.manual_seed(seed)
    learner = Learner(ours, projectors=projectors)

    def pixels_of(batch: Any) -> Tensor:
        return scales.encoder.by_stream["view"].standardize(batch.streams["view"][:, :, -1])

    @torch.no_grad()
    def best_r2() -> float:
        fit = data.probe.gather(data.probe.sample_stratified_indices(data.probe_windows)).to(DEVICE)
        held = data.validation.gather(
            data.validation.sample_stratified_indices(settings.validation_windows)
        ).to(DEVICE)
        scores = []
        for fitted, scored in zip(*(learner.readouts(pixels_of(b)[:, 0]) for b in (fit, held)), strict=True):
            probe, r2 = LinearProbe(width, 2).to(DEVICE), StateProbeR2(1, 2).to(DEVICE)
            probe.update(fitted, fit.state[:, 0])
            r2.update(probe.compute()(scored), held.state[:, 0], torch.zeros_like(held.episode))
            scores.append(r2.compute().item())
        return max(scores)

    curve, spent = [], 0.0
    for pause in np.linspace(0, duration, RACE_VALIDATIONS + 1)[1:]:
        learner.model.train()
        while spent < pause:
            batch = train.gather(rng.integers(len(train), size=RACE_WINDOWS)).to(DEVICE)
            inputs = pixels_of(batch), scales.standardize_actions(batch.actions)
            # Our one cycle of the rate, laid over its time.
            share = OptimizerSettings().compute_lr_factor(int(1000 * spent / duration), 1000)
            learner.optimizer.param_groups[0]["lr"] = lr * share
            started = time.perf_counter()
            learner.step(*inputs, sigreg_weight)
            torch.get_device_module(DEVICE).synchronize()
            spent += time.perf_counter() - started
        learner.model.eval()
        curve.append((spent, best_r2()))
    return curve
