"""What an import found in the recordings, and what it did about it. Shards and reports store these."""

from collections import defaultdict
from collections.abc import Iterable

from truejepa.frozen_model import FrozenModel

MAX_LISTED_EPISODES = 3


class Finding(FrozenModel):
    kind: str
    """Such as `gap` or `resampling`. docs/importing.md lists the kinds."""
    message: str
    """It names no absolute path, since reports leave the machine."""
    episodes: tuple[str, ...] = ()
    """The ids of the episodes that it applies to. Empty if it applies to the whole import."""

    def format_line(self) -> str:
        if not self.episodes:
            return self.message
        if len(self.episodes) > MAX_LISTED_EPISODES:
            return f"{self.message} ({len(self.episodes):,} episodes, such as {self.episodes[0]})"
        return f"{self.message} ({', '.join(self.episodes)})"


def merge_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each distinct message, with all of its episodes, grouped by kind."""
    episodes: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for finding in findings:
        episodes[finding.kind][finding.message].update(dict.fromkeys(finding.episodes))
    return tuple(
        Finding(kind=kind, message=message, episodes=tuple(ids))
        for kind, by_message in episodes.items()
        for message, ids in by_message.items()
    )


def summarize_findings(findings: Iterable[Finding], max_line_count: int) -> dict[str, tuple[str, ...]]:
    """By kind, the first `max_line_count` findings as text, and a count of the rest."""
    by_kind: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(finding)
    summary = {}
    for kind, members in by_kind.items():
        lines = [finding.format_line() for finding in members[:max_line_count]]
        if omitted_count := len(members) - len(lines):
            lines.append(f"{omitted_count:,} more are listed in the manifest.json of the shards.")
        summary[kind] = tuple(lines)
    return summary
