"""Reading back what W&B wrote in offline mode, which is what `wandb sync` would upload."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@dataclass
class OfflineRun:
    directory: Path
    id: str = ""
    name: str = ""
    group: str = ""
    job_type: str = ""
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)

    def table(self, key):
        [path] = (self.directory / "files/media/table").glob(f"{key}_*.json")
        table = json.loads(path.read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def media(self):
        """Keys of pictures and videos, from their files' names."""
        files = [
            *self.directory.glob("files/media/images/*/*"),
            *self.directory.glob("files/media/videos/*/*"),
        ]
        return {f"{path.parent.name}/{path.name.rsplit('_', 2)[0]}" for path in files}


def records(path):
    """The file is a LevelDB log: blocks of fragments, each with a checksum, a length and a kind."""
    data, position, message = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(message)
            message = b""


def offline_runs(directory):
    runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        runs.append(run := OfflineRun(path.parent))
        for record in records(path):
            if record.HasField("run"):
                run.id, run.name = record.run.run_id, record.run.display_name
                run.group, run.job_type = record.run.run_group, record.run.job_type
            if record.HasField("exit"):
                run.exit_code = record.exit.exit_code
            if record.HasField("history"):
                run.history.append(_values(record.history.item))
            run.config |= _values([*record.run.config.update, *record.config.update])
    return runs


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
