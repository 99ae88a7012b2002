"""An import in two passes: episodes are decoded into a spool, which is aligned and calibrated into shards."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from truejepa.data.calibration import CalibratedSource
from truejepa.data.importers.alignment import choose_rate
from truejepa.data.importers.assembly import EpisodeAssembler
from truejepa.data.importers.decoding import EpisodeDecoder
from truejepa.data.importers.formats import open_reader
from truejepa.data.importers.mapping import KeyMapping
from truejepa.data.importers.options import ImportOptions
from truejepa.data.importers.recording import Recording
from truejepa.data.shard_writer import ORIGIN, write_shards
from truejepa.episode import DataSpec, Episode
from truejepa.errors import DataError
from truejepa.files import hash_json, lock_directory, remove_path, write_atomically
from truejepa.progress import console, track

# Episodes decoded at once, which bounds memory.
MAX_DECODERS = 8


def import_recordings(src: str, dest: Path, options: ImportOptions) -> None:
    """Writes `dest` atomically. After a failure, the same call resumes."""
    dest = dest.resolve()
    with lock_directory(dest, dest.parent / f".{dest.name}.lock"):
        is_occupied = dest.exists() and (not dest.is_dir() or any(dest.iterdir()))
        exists_error = DataError(
            f"{dest} already exists. Import into a new directory, or delete that one first."
        )
        if is_occupied and not (dest / ORIGIN).is_file():
            raise exists_error
        if not is_occupied and (dest == Path.cwd() or dest.is_mount()):
            raise DataError(
                f"{dest} is in use, and cannot be replaced. Import into a new directory within it."
            )
        mapping = KeyMapping(open_reader(src, options), options)
        spool = Spool(dest.parent / f".{dest.name}.spool", mapping)
        if not is_occupied:
            try:
                spool.fill()
                write_shards(
                    CalibratedSource(spool, spool.spec, options.thresholds),
                    dest,
                    origin=spool.origin,
                    codec=options.codec,
                    findings=mapping.reader.findings.get(None, ()),
                )
            except BaseException:
                spool.clean_up_after_failure()
                raise
        elif (dest / ORIGIN).read_bytes() == spool.origin.encode():
            console.print(f"{dest} already holds the same import.")
        else:
            raise exists_error
        remove_path(spool.directory)


class Spool(Sequence[Episode]):
    """A file for each decoded episode, named by the hash of its inputs, so a stale one is never read."""

    def __init__(self, directory: Path, mapping: KeyMapping) -> None:
        self.directory, self._mapping = directory, mapping
        self._paths = [
            directory / f"{mapping.compute_fingerprint(name)}.recording"
            for name in track(mapping.names, "Checking files", len(mapping.names))
        ]
        self._identities = list(map(mapping.identify_episode, mapping.names))
        self._rate = mapping.options.rate

    @property
    def origin(self) -> str:
        """A hash of all that the shards are made from."""
        options = self._mapping.options.model_dump(mode="json")
        return hash_json([[path.stem for path in self._paths], self._identities, options])

    @property
    def spec(self) -> DataSpec:
        spec = self._mapping.spec
        streams = {
            name: stream.model_copy(update={"rate": self._rate}) for name, stream in spec.streams.items()
        }
        return spec.model_copy(update={"streams": streams})

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        episode_id, group = self._identities[index]
        return self._load_assembler(index).build_episode(episode_id, group, self._rate)

    def fill(self) -> None:
        """Decode the episodes that the spool lacks, and choose the rate of all."""
        if decoded_count := sum(path.exists() for path in self._paths):
            console.print(f"Resuming: {decoded_count:,} of {len(self):,} episodes are already decoded.")
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_DECODERS))
        try:
            periods = list(
                track(pool.map(self._decode_episode, range(len(self))), "Decoding episodes", len(self))
            )
        except KeyboardInterrupt:
            console.print("Stopping once the episodes under way are decoded.")
            raise
        finally:
            pool.shutdown(cancel_futures=True)
        known_periods = list(filter(None, periods))
        self._rate = self._rate or (
            choose_rate(known_periods) if known_periods else self._mapping.reader.rate
        )

    def clean_up_after_failure(self) -> None:
        if decoded_count := sum(path.exists() for path in self._paths):
            console.print(
                f"{decoded_count:,} of {len(self):,} episodes are decoded, and kept in {self.directory}. "
                "Run the same command to resume, or delete that directory."
            )
        elif self.directory.exists() and not any(self.directory.iterdir()):
            self.directory.rmdir()

    def _load_assembler(self, index: int) -> EpisodeAssembler:
        mapping = self._mapping
        recording = Recording.read(self._paths[index], mapping.options.codec, mapping.options.size)
        return EpisodeAssembler(mapping, mapping.names[index], recording)

    def _decode_episode(self, index: int) -> float | None:
        """Returns the period of the episode's slowest part."""
        if self._paths[index].exists():
            return self._load_assembler(index).slowest_period
        name = self._mapping.names[index]
        with write_atomically(self._paths[index]) as temporary_path:
            recording = EpisodeDecoder(self._mapping, name, temporary_path).write_recording()
            assembler = EpisodeAssembler(self._mapping, name, recording)
            # A faulty episode stops the import now, and not after all others are decoded.
            episode = assembler.build_episode(*self._identities[index], self._rate)
            replace(episode, references={}).get_columns(self._mapping.spec)
        return assembler.slowest_period
