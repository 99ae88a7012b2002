"""Adapts a `LatentModel` from another code base to `EvaluableModel`, and validates what it returns."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from truejepa.data.windows import Batch, compute_clip_indices
from truejepa.episode import DataSpec
from truejepa.errors import ConfigError
from truejepa.models.latent_model import LatentModel

UNKNOWN_SHA256 = "unknown"
# Relative to the largest output. Batches of one shape use the same kernels, so rounding stays under it.
REPEAT_TOLERANCE = 1e-4
CHECKED_ROLLOUT_STEPS = 2


class ExternalShape(NamedTuple):
    latent_dim: int
    num_frames: int


class ExternalEncoder:
    """Calls `encode` on each observation separately, so that no token can depend on a later observation."""

    def __init__(
        self, model: LatentModel, label: str, spec: DataSpec, sample: Batch, batch_size: int
    ) -> None:
        self.model, self.label, self.spec, self.batch_size = model, f"{label}.encode", spec, batch_size
        self.takes_references = (
            bool(spec.tactile) and "references" in inspect.signature(model.encode).parameters
        )
        self.token_shape: torch.Size | None = None
        self.num_tokens, self.latent_dim = self(sample.streams, sample.references).shape[2:]

    def __call__(self, clips: Mapping[str, Tensor], references: Mapping[str, Tensor], /) -> Tensor:
        window_count, observation_count = next(iter(clips.values())).shape[:2]
        observations = {name: values.flatten(0, 1) for name, values in clips.items()}
        chunks = [
            self._encode_observations(
                {name: values[rows] for name, values in observations.items()},
                {name: images[rows // observation_count] for name, images in references.items()},
            )
            for rows in torch.arange(window_count * observation_count).split(self.batch_size)
        ]
        return torch.cat(chunks).unflatten(0, (window_count, observation_count))

    def _encode_observations(self, clips: dict[str, Tensor], references: dict[str, Tensor]) -> Tensor:
        """Clips `(B, F, ...)` to the tokens `(B, N, D)` of their last frame."""
        streams = {
            name: values / 255 if self.spec.streams[name].is_image else values.float()
            for name, values in clips.items()
        }
        scaled_references = {name: images / 255 for name, images in references.items()}
        options = {"references": scaled_references} if self.takes_references else {}
        frames = next(iter(streams.values()))
        tokens = _call_method(self.model.encode, self.label, frames.device, streams, **options)
        batch_size, frame_count = frames.shape[:2]
        is_valid = tokens.ndim == 4 and len(tokens) == batch_size and tokens.shape[1] in (1, frame_count)
        if not is_valid or not tokens.numel():
            raise ConfigError(
                f"{self.label} returned shape {tuple(tokens.shape)}, expected (B, T, N, D) with "
                f"B={batch_size} and T={frame_count}. For one vector per frame, return latents[:, :, None]."
            )
        self.token_shape = self.token_shape or tokens.shape[2:]
        if tokens.shape[2:] != self.token_shape:
            raise ConfigError(
                f"{self.label} returned (N, D) = {tuple(tokens.shape[2:])} after "
                f"{tuple(self.token_shape)}. Return the same number of tokens for every input."
            )
        if not tokens.isfinite().all():
            raise ConfigError(
                f"{self.label} returned NaN or infinity. Check its weights and its preprocessing: images "
                "are float32 in [0, 1]."
            )
        return tokens[:, -1]


class ExternalModel:
    """`sample` holds at least two single observations, on the model's device. `label` names it in errors."""

    decoder = head = None

    def __init__(
        self, model: LatentModel, label: str, spec: DataSpec, sample: Batch, batch_size: int
    ) -> None:
        self.model: Any = model
        self.label, self.spec, self.device = label, spec, sample.episode.device
        self.action_dim = spec.action.dim if spec.action else 0
        self.encoder = ExternalEncoder(model, label, spec, sample, batch_size)
        self.architecture = ExternalShape(self.encoder.latent_dim, get_size(model, label, "num_frames"))
        has_predictor = getattr(model, "rollout", None) is not None
        self.history = get_size(model, label, "history") if has_predictor else 0
        self._predicted_token_counts = {1, self.encoder.num_tokens}
        self._check_encoder(sample)
        if has_predictor:
            self._check_predictor(sample)

    def encode(self, streams: Mapping[str, Tensor], *, last_only: bool = False) -> Tensor:
        indices = torch.arange(next(iter(streams.values())).shape[1])[-1 if last_only else 0 :]
        frame_indices = compute_clip_indices(indices, self.architecture.num_frames)
        clips = {name: frames[:, frame_indices] for name, frames in streams.items()}
        for name in self.spec.images:
            clips[name] = clips[name] * 255 if clips[name].is_floating_point() else clips[name]
        return self.encoder(clips, {})

    def to_latents(self, tokens: Tensor) -> Tensor:
        return tokens.mean(dim=-2, keepdim=True) if self._predicted_token_counts == {1} else tokens

    def rollout(self, context: Tensor, actions: Tensor | None, steps: int) -> Tensor:
        """Non-finite values are kept: the dynamics gate scores them as a diverged rollout."""
        label, latent_dim = f"{self.label}.rollout", self.architecture.latent_dim
        latents = _call_method(self.model.rollout, label, self.device, context, actions, steps)
        shapes = [(len(context), steps, count, latent_dim) for count in sorted(self._predicted_token_counts)]
        if latents.shape not in shapes:
            raise ConfigError(
                f"{label} returned shape {tuple(latents.shape)}, expected {' or '.join(map(str, shapes))}. "
                "Return the predicted steps without the context, in the latent space of encode."
            )
        return latents

    def _check_encoder(self, sample: Batch) -> None:
        tokens = self.encoder(sample.streams, sample.references)
        if not is_close(tokens, self.encoder(sample.streams, sample.references)):
            raise ConfigError(
                f"{self.label}.encode is not deterministic: two calls with the same input differ. Call "
                ".eval() on its modules, and turn off augmentation, masking and sampling."
            )
        repeated = sample.take(torch.zeros_like(sample.episode))
        if not is_close(tokens[0], self.encoder(repeated.streams, repeated.references)[0]):
            raise ConfigError(
                f"{self.label}.encode depends on the other frames of the batch. Call .eval() on its "
                "modules, and normalise with fixed statistics."
            )

    def _check_predictor(self, sample: Batch) -> None:
        context = self.encoder(sample.streams, sample.references).repeat(1, self.history, 1, 1)
        action_count = self.history - 1 + CHECKED_ROLLOUT_STEPS
        actions = context.new_zeros(len(context), action_count, self.action_dim) if self.action_dim else None
        latents = self.rollout(context, actions, CHECKED_ROLLOUT_STEPS)
        self._predicted_token_counts = {latents.shape[2]}
        if not is_close(latents, self.rollout(context, actions, CHECKED_ROLLOUT_STEPS)):
            raise ConfigError(
                f"{self.label}.rollout is not deterministic: two calls with the same input differ. Call "
                ".eval() on its modules, and return the mean of a stochastic prediction."
            )


def get_size(model: object, label: str, attribute: str) -> int:
    """The value of an optional attribute of a `LatentModel`, which defaults to 1."""
    value = getattr(model, attribute, 1)
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{label}.{attribute} is {value!r}. Set it to a positive integer.")
    return value


def list_modules(model: object) -> list[nn.Module]:
    """`model` if it is a module, and the modules among its attributes or bound to its methods."""
    values = [model, *tree_leaves(getattr(model, "__dict__", {}))]
    owners = (value.__self__ if inspect.ismethod(value) else value for value in values)
    modules = list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))
    children = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in children]


def get_device(model: object) -> torch.device:
    """The device of the model's first parameter or buffer, or the CPU."""
    tensors = (t for module in list_modules(model) for t in (*module.parameters(), *module.buffers()))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def compute_weights_sha256(model: object) -> str:
    """For any dtype. `UNKNOWN_SHA256` if `list_modules` finds no weights."""
    digest, has_weights = hashlib.sha256(), False
    for module in list_modules(model):
        for name, tensor in sorted(module.state_dict().items()):
            if isinstance(tensor, Tensor):
                raw_bytes = tensor.cpu().contiguous().flatten().view(torch.uint8)
                digest.update(name.encode() + raw_bytes.numpy().tobytes())
                has_weights = True
    return digest.hexdigest() if has_weights else UNKNOWN_SHA256


@contextmanager
def use_eval_mode(*models: object) -> Iterator[None]:
    """Afterwards each submodule has its own earlier mode again, which `train()` would not restore."""
    roots = [module for model in models for module in list_modules(model)]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def is_close(first: Tensor, second: Tensor) -> bool:
    tolerance = REPEAT_TOLERANCE * first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


def _call_method(method: Any, label: str, device: torch.device, *arguments: Any, **options: Any) -> Tensor:
    """Call the user's `method` on copies of the tensors, and return its result as float32 on `device`."""
    # A tensor that the model caches in inference mode could not be used in its later training.
    with torch.inference_mode(False), torch.no_grad():
        arguments, options = tree_map_only(Tensor, Tensor.clone, (arguments, options))
        shapes = tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), arguments)
        try:
            result = method(*arguments, **options)
        except Exception as error:
            error.add_note(f"truejepa called {label}({', '.join(map(str, shapes))}) on {device}.")
            raise
    if not isinstance(result, Tensor):
        raise ConfigError(f"{label} returned a {type(result).__name__}. Return one torch.Tensor.")
    return result.detach().to(device, torch.float32, copy=True)
