"""Writes episodes as a directory of shards, in memory that does not depend on an episode's length."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from truejepa.data.manifest import EpisodeEntry, Manifest, ShardEntry
from truejepa.data.shard_files import StreamedArray, get_spans_key, write_arrays
from truejepa.data.verification import record_verified
from truejepa.episode import DataSpec, Episode, get_stream_key
from truejepa.files import write_atomically
from truejepa.findings import Finding, merge_findings
from truejepa.frames import RAW, Codec, Frames, FrameSequence, iterate_blocks
from truejepa.progress import track

SHARD_BYTES = 2**27
ORIGIN = "origin.sha256"


class Source(Protocol):
    """A simulator or an importer."""

    @property
    def spec(self) -> DataSpec: ...

    def __len__(self) -> int: ...

    def iterate_episodes(self) -> Iterator[Episode]: ...


def write_shards(
    source: Source,
    directory: Path,
    shard_bytes: int = SHARD_BYTES,
    *,
    origin: str = "",
    codec: Codec = RAW,
    findings: Iterable[Finding] = (),
) -> None:
    """Write a source to `directory` atomically. `origin` identifies the writer that made it."""
    spec, findings = source.spec, list(findings)
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        shards: list[ShardEntry] = []
        shard = _ShardBuilder(spec, codec)

        def write_shard() -> None:
            shards.append(shard.write_file(temporary_path / f"shard-{len(shards):05d}.safetensors"))

        for episode in track(source.iterate_episodes(), "Writing episodes", len(source)):
            shard.add_episode(episode)
            findings += episode.list_findings()
            if shard.byte_count >= shard_bytes:
                write_shard()
                shard = _ShardBuilder(spec, codec)
        if shard.byte_count:
            write_shard()
        manifest = Manifest(spec=spec, codec=codec, findings=merge_findings(findings), shards=tuple(shards))
        manifest.write(temporary_path)
        if origin:
            (temporary_path / ORIGIN).write_text(origin)
    record_verified(directory, manifest)


class _ShardBuilder:
    """Collects the arrays of episodes, whose frames are read only when the file is written."""

    def __init__(self, spec: DataSpec, codec: Codec) -> None:
        self.spec, self.codec, self.byte_count = spec, codec, 0
        self._compressed_keys = [get_stream_key(name) for name in spec.images if codec != RAW]
        self._episodes: list[Episode] = []
        self._parts: dict[str, list[StreamedArray]] = {}
        self._compressed_sizes = dict.fromkeys(self._compressed_keys, 0)

    def add_episode(self, episode: Episode) -> None:
        for key, values in episode.get_columns(self.spec).items():
            if key in self._compressed_keys:
                self._add_compressed_frames(key, values)
            else:
                self._add_part(key, values.dtype, values.shape, iterate_blocks(values))
        self._episodes.append(episode)

    def write_file(self, path: Path) -> ShardEntry:
        # Both read and hash every frame, during which they release the GIL.
        with ThreadPoolExecutor(1) as pool:
            entries = pool.map(_build_entry, self._episodes)
            sha256 = write_arrays(
                path, {key: _concatenate_parts(parts) for key, parts in self._parts.items()}
            )
        return ShardEntry(file=path.name, size=path.stat().st_size, sha256=sha256, episodes=tuple(entries))

    def _add_compressed_frames(self, key: str, frames: Frames) -> None:
        if not isinstance(frames, FrameSequence) or frames.codec != self.codec:
            frames = FrameSequence.from_array(frames, frames.shape[1:], self.codec)
        spans, size, blocks = frames.pack_bytes()
        spans[spans[..., 1] > 0] += self._compressed_sizes[key]
        self._compressed_sizes[key] += size
        self._add_part(get_spans_key(key), spans.dtype, spans.shape, [spans])
        self._add_part(key, frames.dtype, (size,), blocks)

    def _add_part(self, key: str, dtype: np.dtype, shape: tuple[int, ...], blocks: Iterable[Any]) -> None:
        self._parts.setdefault(key, []).append(StreamedArray(dtype, shape, blocks))
        self.byte_count += dtype.itemsize * int(np.prod(shape))


def _build_entry(episode: Episode) -> EpisodeEntry:
    fields = {name: getattr(episode, name) for name in EpisodeEntry.model_fields if name != "digest"}
    return EpisodeEntry(**fields, digest=episode.compute_digest())


def _concatenate_parts(parts: Sequence[StreamedArray]) -> StreamedArray:
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return StreamedArray(parts[0].dtype, shape, itertools.chain.from_iterable(p.blocks for p in parts))
