"""Writes a bundle's weights files and `bundle.json`, without images of data that is not exportable."""

from pathlib import Path

from safetensors.torch import save

from truejepa.bundle import BUNDLE_JSON, WEIGHTS, Bundle, get_control_filename
from truejepa.data.sources import is_uri
from truejepa.errors import CheckpointError
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.image_means import list_missing_means, withhold_image_means
from truejepa.models.world_model import WorldModel
from truejepa.redaction import PathRedactor
from truejepa.report import MODEL, RANDOM_ENCODER, Federation


def write_weights(
    checkpoint: Checkpoint, redactor: PathRedactor, output_directory: Path
) -> tuple[WorldModel, Bundle]:
    """Return the trained model and the metadata as they were written."""
    run, federation = checkpoint.run, checkpoint.federation
    # Federated training fits the means on its probe, and accepts a directory as probe only if exportable.
    are_means_public = run.spec.exportable or bool(federation and not is_uri(federation.probe_source))
    hashes = dict(checkpoint.withheld_means)
    for name in *checkpoint.rivals, RANDOM_ENCODER, MODEL:
        model = checkpoint.build_stored_model(name)
        for stream, digest in ({} if are_means_public else withhold_image_means(model)).items():
            if hashes.setdefault(stream, digest) != digest:
                raise CheckpointError(
                    f"The models in {checkpoint.path} have different mean images of {stream}, so one cannot "
                    "be recomputed. Train again on data that was imported with --exportable."
                )
        # safetensors' own writer makes a file that only its owner can read.
        path = output_directory / (WEIGHTS if name == MODEL else get_control_filename(name))
        path.write_bytes(save(model.state_dict()))
    if list_missing_means(model):
        _verify_recomputation(checkpoint, hashes)
    redacted = redactor.redact(run.model_dump(mode="json", include={"source", "config", "architecture"}))
    if not run.spec.exportable:
        # A fingerprint is a linear projection of a frame, from which a blurred image could be estimated.
        redacted["seen"] = run.seen.model_dump(mode="json") | {"fingerprints": None}
    metadata = Bundle(
        checkpoint_sha256=checkpoint.sha256,
        config_sha256=checkpoint.config_sha256,
        withheld_means=hashes,
        run=run.model_dump(mode="json") | redacted,
        training=checkpoint.training,
        curves=checkpoint.curves,
        federation=federation and Federation.model_validate(redactor.redact(federation.model_dump())),
        rivals=tuple(checkpoint.rivals),
    )
    metadata.write(output_directory / BUNDLE_JSON)
    return model, metadata


def _verify_recomputation(checkpoint: Checkpoint, hashes: dict[str, str]) -> None:
    """Refuse a bundle that could never be loaded. The check is skipped if the data has moved or changed."""
    shards = checkpoint.find_training_data()
    if shards is not None and checkpoint.recompute_image_means(shards, hashes) is None:
        raise CheckpointError(
            f"The mean image in {checkpoint.path} cannot be recomputed from {shards.directory}, so a bundle "
            "without it could not be loaded. Train the model again with this version of truejepa."
        )
