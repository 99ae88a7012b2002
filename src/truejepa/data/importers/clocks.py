"""Gives each part of an episode a time for each of its rows, on a clock that all parts share."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from truejepa.data.importers.options import ImportOptions, get_option_name
from truejepa.data.importers.tracks import GAP_PERIODS, Track, Tracks, format_rate, is_same_rate
from truejepa.errors import DataError
from truejepa.findings import Finding

ROW_CLOCK = "--times"
"""The role of a part that holds only times, one for each row of the other parts."""
MIN_OVERLAP_FRACTION = 0.5
# In periods. One dropped row gives a drift of 1.
MAX_SAME_CLOCK_DRIFT = 0.9
# A recorder that logs a row for each frame may lose this fraction of either when it stops.
SURPLUS_FRACTION = 0.05


class ClockAssigner:
    """Raises `DataError` where the rows could be paired in more than one way."""

    def __init__(self, tracks: Mapping[str, Track], options: ImportOptions, location: str) -> None:
        self.recorded, self.options, self.location = dict(tracks), options, location
        self.findings: list[Finding] = []
        self.is_timed = any(track.times is not None for track in tracks.values())

    def build_segments(self) -> list[Tracks]:
        """The tracks between restarts of the clock. Without any times, rows are one second apart."""
        tracks = {role: self._close_actions(track) for role, track in self.recorded.items()}
        if self.is_timed:
            tracks = self._time_remaining_tracks(self._share_row_times(tracks))
        else:
            tracks = {
                role: replace(track, times=np.arange(self._count_times(track), dtype=float), period=1)
                for role, track in tracks.items()
            }
            if len(tracks) > 1:
                self._record_finding("pairing", "No timestamps were used, so the parts are paired by index.")
        return [self._share_origin(segment) for segment in self._split_at_restarts(tracks)]

    def _count_times(self, track: Track) -> int:
        """Action i leads from frame i to the next, so the last frame's action is optional."""
        if not track.is_actions:
            return track.row_count
        counts = {other.row_count for other in self.recorded.values() if not other.is_actions}
        if track.row_count + 1 in counts and track.row_count not in counts:
            return track.row_count + 1
        return track.row_count + (track.times is None and min(counts) > track.row_count)

    def _close_actions(self, track: Track) -> Track:
        if track.times is None or self._count_times(track) == len(track.times):
            return track
        return replace(track, times=np.append(track.times, track.times[-1] + track.period))

    def _share_row_times(self, tracks: Tracks) -> Tracks:
        """A video with a frame for each row of a timed table takes that table's times."""
        tables = {r: t for r, t in tracks.items() if t.times is not None and not t.is_video}
        if all(role in tables for role in tracks):
            return {role: track for role, track in tracks.items() if role != ROW_CLOCK}
        nominal_videos: Tracks = {}
        offset = 0.0
        for role, track in tracks.items():
            if not track.is_video:
                continue
            donors = {
                r: table for r, table in tables.items() if self._has_frame_for_each_row(track, r, table)
            }
            if donor_role := _choose_donor(donors):
                times = tables[donor_role].seconds[: track.row_count]
                tracks[role] = replace(track, is_video=False).with_times(times)
                if _compute_drift(track, tracks[role]) < MAX_SAME_CLOCK_DRIFT:
                    offset = times[0] - track.seconds[0]
                if abs(times - track.seconds[: len(times)]).max() > track.period / 2:
                    message = f"{role} has a frame for each row of {donor_role}, and takes its times."
                    self._record_finding("pairing", message)
            elif track.is_nominal:
                twins = (v for v in nominal_videos.values() if v.row_count == track.row_count)
                twin = next((video for video in twins if is_same_rate(video.period, track.period)), track)
                tracks[role] = nominal_videos[role] = replace(track, times=twin.times, period=twin.period)
        # The videos share a clock, whose offset from the table's is now known.
        return {role: t.shift_times(offset) if t.is_video else t for role, t in tracks.items()}

    def _has_frame_for_each_row(self, video: Track, role: str, table: Track) -> bool:
        surplus = abs(video.row_count - len(table.seconds))
        if not surplus:
            return video.is_nominal or _compute_drift(video, table) < MAX_SAME_CLOCK_DRIFT
        is_near = role == ROW_CLOCK or surplus <= max(2, SURPLUS_FRACTION * video.row_count)
        if not (is_near and video.is_nominal) or _compute_drift(video, table) <= surplus + GAP_PERIODS:
            return False
        # Dropped rows cannot explain this drift, so the video's nominal times are not those of its frames.
        if not self.options.trim:
            raise self._build_length_error()
        return True

    def _time_remaining_tracks(self, tracks: Tracks) -> Tracks:
        timed = {role: track for role, track in tracks.items() if track.times is not None}
        for role in [role for role in tracks if role not in timed]:
            count = self._count_times(tracks[role])
            donors = {other_role: t for other_role, t in timed.items() if len(t.seconds) == count}
            if donor_role := _choose_donor(donors):
                times, pairing = timed[donor_role].seconds, f"paired by index with {donor_role}"
            elif not donors and (filled := _find_undropped_times(timed, count)) is not None:
                times, pairing = filled, "taken to have a row for every frame, those in gaps included"
            elif not donors and (donor_role := _choose_donor(timed)):
                if not self.options.trim:
                    raise self._build_length_error()
                donor_role = max(timed, key=lambda other_role: len(timed[other_role].seconds))
                times, pairing = timed[donor_role].seconds[:count], f"paired by index with {donor_role}"
            else:
                raise DataError(
                    f"In episode {self.location}, {role} has no timestamps, and the other parts are on "
                    f"different clocks ({self._describe_lengths()}). Give its times with "
                    f"--times {get_option_name(role)}=KEY."
                )
            tracks[role] = tracks[role].with_times(times)
            if donor_role != ROW_CLOCK:
                self._record_finding("pairing", f"{role} has no timestamps, so it is {pairing}.")
        return tracks

    def _split_at_restarts(self, tracks: Tracks) -> list[Tracks]:
        segments = {}
        for role, track in tracks.items():
            restarts = np.flatnonzero(np.diff(track.seconds) <= -track.period / 2 - 1e-9) + 1
            edges = 0, *restarts.tolist(), len(track.seconds)
            # A smaller step back is jitter.
            segments[role] = [
                replace(track, times=np.maximum.accumulate(track.seconds[first:stop]), first_row=first)
                for first, stop in itertools.pairwise(edges)
            ]
        if len({len(parts) for parts in segments.values()}) > 1:
            role = max(segments, key=lambda role: len(segments[role]))
            other_role = min(segments, key=lambda role: len(segments[role]))
            raise DataError(
                f"In episode {self.location}, the clock of {role} steps back at row "
                f"{segments[role][-1].first_row}, but that of {other_role} does not do so as often. "
                "Repair the times, or split the episode there."
            )
        return [dict(zip(segments, parts, strict=True)) for parts in zip(*segments.values(), strict=True)]

    def _share_origin(self, tracks: Tracks) -> Tracks:
        starts = {role: track.seconds[0] for role, track in tracks.items()}
        # A video counts from its own start, and a log often from 1970 or from the computer's boot.
        relative = [role for role, track in tracks.items() if track.is_video or starts[role] == 0]
        absolute = [role for role in tracks if role not in relative]
        shifts = starts if self.options.align == "start" else {}
        if not shifts and relative and absolute:
            origin = min(starts[role] for role in absolute)
            if origin > max(tracks[role].seconds[-1] for role in relative):
                shifts = dict.fromkeys(absolute, origin - min(starts[role] for role in relative))
                names = f"{absolute[0]} and {relative[0]}"
                self._record_finding(
                    "pairing", f"{names} are on different clocks, and are taken to start together."
                )
        tracks = {role: track.shift_times(-shifts.get(role, 0)) for role, track in tracks.items()}
        self._check_overlap(tracks, has_assumed_origin=bool(shifts))
        return tracks

    def _check_overlap(self, tracks: Tracks, *, has_assumed_origin: bool) -> None:
        """Unequal durations are the only sign that an assumed start or a nominal rate is wrong."""
        starts, lasts = np.array([track.seconds[[0, -1]] for track in tracks.values()]).T
        periods = np.array([track.period for track in tracks.values()])
        if self.options.trim and starts.max() <= lasts.min():
            return
        ends, is_nominal = lasts + periods, all(track.is_nominal for track in tracks.values())
        slack = (0.99 if is_nominal else GAP_PERIODS) * periods.max()
        if (is_nominal or has_assumed_origin) and np.ptp(ends) > slack:
            raise self._build_length_error()
        videos = np.array([track.is_video and track.is_nominal for track in tracks.values()])
        logs = np.array([not track.is_video for track in tracks.values()])
        # A log that starts late confirms a video's nominal rate by its end or by its duration.
        differences = [abs(values[videos, None] - values[logs]) for values in (ends, ends - starts)]
        if (np.minimum(*differences) > slack).any():
            raise self._build_length_error()
        if ends.min() - starts.max() < MIN_OVERLAP_FRACTION * (ends - starts).max():
            spans = (f"{role} {a:.3f} to {b:.3f} s" for role, a, b in zip(tracks, starts, lasts, strict=True))
            remedy = " If they share one clock, give --trim to keep the overlap." * bool(
                starts.max() < lasts.min()
            )
            raise DataError(
                f"The parts of episode {self.location} overlap for less than half of the longest: "
                f"{', '.join(spans)}. If they start together on separate clocks, give --align start.{remedy}"
            )

    def _describe_lengths(self) -> str:
        return ", ".join(
            f"{role} has {t.row_count}" + ("" if t.times is None else f" at {format_rate(t.period)}")
            for role, t in self.recorded.items()
        )

    def _build_length_error(self) -> DataError:
        untimed = [role for role, track in self.recorded.items() if track.times is None]
        condition = "start together at one rate" if untimed else "start together and these rates are true"
        remedy = "Otherwise give the true times with --times or --time-unit"
        remedy += ", or --align index if each part has a row for each frame" * self.is_timed
        return DataError(
            f"The parts of episode {self.location} differ in length: {self._describe_lengths()}. "
            f"If they {condition}, give --trim to cut them to the shortest. {remedy}."
        )

    def _record_finding(self, kind: str, message: str) -> None:
        self.findings.append(Finding(kind=kind, message=message))


def _compute_drift(first: Track, second: Track) -> float:
    """How far apart the times of row i get, in periods, if the first rows coincide."""
    count = min(len(first.seconds), len(second.seconds))
    offsets = first.seconds[:count] - second.seconds[:count]
    return float(abs(offsets - offsets[0]).max() / min(first.period, second.period))


def _choose_donor(candidates: Tracks) -> str | None:
    """The candidate whose times another part may take, or None if the choice would matter."""
    if ROW_CLOCK in candidates:
        return ROW_CLOCK
    if not candidates:
        return None
    first_role = next(iter(candidates))
    drift = max(_compute_drift(candidates[first_role], track) for track in candidates.values())
    return first_role if drift < MAX_SAME_CLOCK_DRIFT else None


def _find_undropped_times(tracks: Tracks, count: int) -> np.ndarray | None:
    """The times of a track with its gaps filled, if there are `count` of them."""
    for track in tracks.values():
        first, last = track.seconds[[0, -1]]
        if count > len(track.seconds) and round((last - first) / track.period) + 1 == count:
            return np.linspace(first, last, count)
    return None
