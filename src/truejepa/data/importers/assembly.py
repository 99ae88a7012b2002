"""Turns a `Recording` into an `Episode` at one rate."""

import numpy as np

from truejepa.data.importers import poses
from truejepa.data.importers.alignment import Alignment, align_segments, average_actions
from truejepa.data.importers.clocks import ROW_CLOCK, ClockAssigner
from truejepa.data.importers.mapping import ACTIONS, STATE, KeyMapping
from truejepa.data.importers.options import MAX_RATE
from truejepa.data.importers.reader import Name
from truejepa.data.importers.recording import Recording
from truejepa.data.importers.tracks import Track, format_rate
from truejepa.episode import Episode
from truejepa.errors import DataError
from truejepa.findings import Finding
from truejepa.frames import Frames

MAX_UPSAMPLING = 10


class EpisodeAssembler:
    def __init__(self, mapping: KeyMapping, name: Name, recording: Recording) -> None:
        self.mapping, self.options, self.recording = mapping, mapping.options, recording
        self.location = str(mapping.reader.root / name)
        self._clocks = ClockAssigner(self._build_tracks(), self.options, self.location)
        self._segments = self._clocks.build_segments()

    @property
    def slowest_period(self) -> float | None:
        """In seconds. None for an episode without timestamps."""
        return max(track.period for track in self._segments[0].values()) if self._clocks.is_timed else None

    def build_episode(self, episode_id: str, group: str, rate: float | None) -> Episode:
        recording, (rows, breaks, findings) = self.recording, self._align_rows(rate)
        steps = [
            poses.compute_pose_deltas(recording.tables[role][rows[role]]) for role in self.mapping.pose_roles
        ]
        if ACTIONS in rows:
            steps.append(average_actions(recording.tables[ACTIONS], rows[ACTIONS], breaks))
        # Only now, since float32 would lose the steps between large coordinates.
        with np.errstate(over="ignore"):
            actions = np.hstack(steps).astype(np.float32) if steps else None
            tables = {
                role: values[rows[role]].astype(np.float32)
                for role, values in recording.tables.items()
                if role != ACTIONS
            }
        streams: dict[str, Frames] = {
            name: tables[name] if name in tables else recording.get_frames(name).select_rows(rows[name])
            for name in self.options.streams
        }
        return Episode(
            id=episode_id,
            group=group,
            streams=streams,
            actions=actions,
            state=tables.get(STATE),
            references=recording.references,
            start=self._find_start(rows),
            breaks=tuple(breaks.tolist()),
            findings=(*recording.findings, *self._clocks.findings, *findings, *self._check_bounds(actions)),
        )

    def _build_tracks(self) -> dict[str, Track]:
        recording, tracks = self.recording, {}
        arrays = recording.spans | recording.tables
        if ROW_CLOCK in recording.times:
            arrays[ROW_CLOCK] = recording.times[ROW_CLOCK]
        for role, array in arrays.items():
            if len(array) + (role == ACTIONS) < 2:
                raise DataError(f"Episode {self.location} has a single frame. Move it out of the directory.")
            track = Track(
                len(array),
                is_image=role in recording.spans,
                is_video=role in recording.videos,
                is_actions=role == ACTIONS,
            )
            tracks[role] = track.with_times(recording.times[role]) if role in recording.times else track
        return tracks

    def _align_rows(self, rate: float | None) -> Alignment:
        lags, period, tolerance = self.options.lags, 1.0, None
        if slowest_period := self.slowest_period:
            period, tolerance = 1 / rate if rate else slowest_period, self.options.tolerance
            if slowest_period < 1 / MAX_RATE:
                raise DataError(
                    f"The times of episode {self.location} give {format_rate(slowest_period)}, over the "
                    f"limit of {MAX_RATE:,} Hz. Convert them to seconds, correct --time-unit, or ignore "
                    "them with --align index."
                )
            if slowest_period > MAX_UPSAMPLING * period:
                raise DataError(
                    f"Episode {self.location} has a part at {format_rate(slowest_period)}, whose rows "
                    f"would be stored over {MAX_UPSAMPLING} times. Lower --rate, or correct --time-unit."
                )
        segments = [
            {role: track.remove_lag(lags.get(role, 0)) for role, track in tracks.items()}
            for tracks in self._segments
        ]
        alignment = align_segments(segments, period, tolerance)
        if len(next(iter(alignment.rows.values()))) - len(alignment.breaks) < 2:
            fault = f"has no two consecutive frames at {format_rate(period)} within --tolerance"
            fault = "is no longer than its --lag" if any(lags.values()) else fault
            raise DataError(f"Episode {self.location} {fault}. Change that option, or remove the episode.")
        return alignment

    def _find_start(self, rows: dict[str, np.ndarray]) -> int:
        """The first frame that no frame of a reference follows."""
        ranges = {
            stream: source for stream, source in self.mapping.references.items() if isinstance(source, slice)
        }
        start = max(
            (int(rows[stream].searchsorted(source.stop - 1)) for stream, source in ranges.items()), default=0
        )
        if start >= len(next(iter(rows.values()))) - 1:
            raise DataError(
                f"Episode {self.location} ends before a frame follows those of its reference. "
                "Give --reference earlier frames, or move the episode out of the directory."
            )
        return start

    def _check_bounds(self, actions: np.ndarray | None) -> list[Finding]:
        action = self.mapping.spec.action
        if actions is None or not action or not action.low or not action.high:
            return []
        if ((actions >= np.float32(action.low)) & (actions <= np.float32(action.high))).all():
            return []
        return [
            Finding(
                kind="actions", message="Some actions lie outside --action-bounds, and are stored unchanged."
            )
        ]
