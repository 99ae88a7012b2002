"""The one schema for results: `report.json` and `samples.csv`."""

import csv
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import Field

from truejepa.files import JsonFileModel, write_atomically
from truejepa.frozen_model import FrozenModel

REPORT_JSON, REPORT_HTML, SAMPLES_CSV = "report.json", "report.html", "samples.csv"
CONFIG_YAML, STATUS_JSON, ROLLOUTS = "config.yaml", "status.json", "rollouts.safetensors"
METRICS_YAML, EPISODES_CSV, STUDIES = "metrics.yaml", "episodes.csv", "studies"
RESULTS = REPORT_JSON, REPORT_HTML, SAMPLES_CSV, ROLLOUTS, METRICS_YAML, EPISODES_CSV

MODEL = "model"
RANDOM_ENCODER, RANDOM_ACTIONS = "random_encoder", "random_actions"
PERSISTENCE, NO_CONTACT, SHUFFLED_ACTIONS = "persistence", "no_contact", "shuffled_actions"
NAIVE_FEDAVG, LOCAL_ONLY, CENTRAL = "naive_fedavg", "local_only", "central"
CONFIGURED_NOISE = "configured_noise"
RIVALS = NAIVE_FEDAVG, LOCAL_ONLY, CENTRAL, CONFIGURED_NOISE
FINE_TUNING, SINGLE_TASK = "fine_tuning", "single_task"
NO_HISTORY, LATENT_DISTANCE = "no_history", "latent_distance"
ACTION_BLIND, LINEAR_DYNAMICS, SUPERVISED = "action_blind", "linear_dynamics", "supervised"
STATE_AXIS = "state_axis"
CONTROLS = (
    *(RANDOM_ENCODER, RANDOM_ACTIONS, PERSISTENCE, NO_CONTACT, SHUFFLED_ACTIONS),
    *RIVALS,
    *(FINE_TUNING, SINGLE_TASK, NO_HISTORY, LATENT_DISTANCE),
    *(ACTION_BLIND, LINEAR_DYNAMICS, SUPERVISED),
)
# The benchmark's protocol.
MIN_EPISODES, MIN_SEEDS = 100, 5
NEVER_REACHED = "Never reached: it is at least this."
NOT_PRIVATE = "The configured noise can be replayed from the seed, so it is not differential privacy."

Role = Literal["gate", "diagnostic", "supporting"]
Status = Literal["pass", "fail", "inconclusive"]
GateResult = Literal["pass", "fail", "inconclusive", "missing"]
Scope = Literal["encoder", "single_site", "full"]
AxisRole = Literal["gated", "deselected", "given", "constant"]
JobState = Literal["queued", "finished", "stopped", "failed", "refused"]


class Record(FrozenModel):
    """One measured value. An undefined one is None, with the reason in `notes`."""

    value: float | None
    confidence_interval: tuple[float, float] | None = None
    sample_size: int = 0
    computation_time: float = 0
    notes: str = ""
    role: Role = "supporting"


def get_value(records: Mapping[str, Record], name: str) -> float | None:
    return records[name].value if name in records else None


class Thresholds(FrozenModel):
    min_r2: float = 0.5
    min_margin: float = 0.05
    saturated_control_r2: float = 0.95
    collapse_std: float = 0.05
    min_held_out_episodes: int = 5
    min_fit_windows_per_dim: int = 8
    # None in reports before schema version 5, whose verdicts did not apply them.
    min_rollout_skill: float | None = None
    given_axis_r2: float | None = None


MIN_ROLLOUT_SKILL, GIVEN_AXIS_R2 = 0.1, 0.95
THRESHOLDS = Thresholds(min_rollout_skill=MIN_ROLLOUT_SKILL, given_axis_r2=GIVEN_AXIS_R2)


class Gate(FrozenModel):
    """One condition of a pass. `value` is None if the result is `missing`."""

    name: str
    result: GateResult
    value: float | None = None
    threshold: float


class StateAxis(FrozenModel):
    """One quantity of the true state: a single column, or the four columns of a quaternion."""

    name: str
    columns: tuple[int, ...]
    kind: Literal["linear", "angle", "quaternion"] = "linear"
    period: float | None = Field(default=None, description="of an angle, in the column's units")
    role: AxisRole = "gated"
    given_by: tuple[str, ...] = Field(default=(), description="the vector streams that contain a given axis")


class Verdict(FrozenModel):
    status: Status
    scope: Scope = "single_site"
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    thresholds: Thresholds
    gates: tuple[Gate, ...] = ()
    state_axes: tuple[StateAxis, ...] = ()


class Training(FrozenModel):
    steps: int
    frames: int = Field(description="frames encoded")
    seconds: float = Field(description="in training steps with data loading, not compilation or validation")
    precision: str
    device: str
    ranks: int
    selection: Literal["early_stop", "callback"] | None = Field(
        default=None,
        description="what chose this step: a stopping rule, or a callback that kept a checkpoint",
    )


class SplitSummary(FrozenModel):
    by: Literal["episode", "group"]
    fit_episodes: int
    held_out_episodes: tuple[str, ...]
    held_out_groups: tuple[str, ...]


class Provenance(FrozenModel):
    checkpoint_sha256: str = Field(description="for an external model, that of its weights")
    controls_sha256: dict[str, str]
    data_sha256: str
    config_sha256: str
    contact_thresholds: dict[str, float] = Field(default_factory=dict)
    import_findings: dict[str, tuple[str, ...]] = Field(default_factory=dict, description="by kind")
    source: str
    streams: dict[str, str] = Field(default_factory=dict, description="each input stream's kind and shape")
    action_dim: int | None = Field(default=None, description="None before schema version 5")
    seed: int
    split: SplitSummary
    evaluators: tuple[str, ...]
    versions: dict[str, str]
    device: str


class Scores(FrozenModel):
    metrics: dict[str, Record]
    controls: dict[str, dict[str, Record]]


def group_by_policy(scores: "Scores | Report") -> dict[str, dict[str, Record]]:
    return {MODEL: scores.metrics, **scores.controls}


class Site(FrozenModel):
    """One participant's part of the training data."""

    groups: tuple[str, ...]
    windows: int


class Round(FrozenModel):
    step: int = Field(description="each participant's steps so far")
    seconds: float = Field(description="wall-clock time for all methods")
    methods: dict[str, dict[str, float]]

    def to_log_metrics(self) -> dict[str, float]:
        """Metrics by logger key. The main model's are also included under central training's keys."""
        by_method = {
            f"rounds/{model_name}/{name}": v
            for model_name, metrics in self.methods.items()
            for name, v in metrics.items()
        }
        return {name: value for name, value in self.methods[MODEL].items() if "/" in name} | by_method


class Federation(FrozenModel):
    participants: tuple[Site, ...]
    probe_source: str
    probe_sha256: str
    landmarks: int
    noise_levels: dict[str, float] = Field(description="by method, lowest first")
    rates: dict[str, float] = Field(default_factory=dict, description="of the controls that have their own")
    privacy: str = NOT_PRIVATE
    planned_rounds: int
    rounds: tuple[Round, ...]

    def get_series(self, method: str, name: str) -> dict[int, float]:
        """The metric `name` of `method` by round number, for the rounds that have it."""
        by_round = enumerate((completed.methods.get(method, {}) for completed in self.rounds), start=1)
        return {number: metrics[name] for number, metrics in by_round if name in metrics}

    def compute_min_noise_ratio(self, method: str) -> float:
        """The minimum over participants and rounds of noise norm / clipped update norm."""
        return min(self.get_series(method, "noise_ratio").values())

    def select_noise_control(self) -> str | None:
        """The run with the lowest noise level whose noise norm is at least that of every update."""
        return next((name for name in self.noise_levels if self.compute_min_noise_ratio(name) >= 1), None)


def format_local_run_name(participant: int) -> str:
    """Uses the participant's index, since a group name may not be a valid file name."""
    return f"{LOCAL_ONLY}_{participant}"


def format_noise_run_name(level: float) -> str:
    return f"noise_{level:g}"


class Test(FrozenModel):
    """Whether a mean over seeds and episodes lies above or below 0."""

    subject: str
    delta: float
    confidence_interval: tuple[float, float]
    p_value: float
    p_adjusted: float = Field(description="by Holm's method, over all tests of the report")
    conclusion: Literal["above", "below", "undecided"]


class Benchmark(FrozenModel):
    seeds: tuple[int, ...]
    shortfalls: tuple[str, ...] = Field(description="the protocol's requirements that are not met")
    metrics: tuple[str, ...] = Field(description="the report's metrics that are aggregated over these seeds")
    tests: tuple[Test, ...]

    @property
    def standing(self) -> str:
        if self.shortfalls:
            return f"Below the protocol: {'; '.join(self.shortfalls)}. Treat these results as preliminary."
        size = f"{len(self.seeds)} seeds and {MIN_EPISODES} episodes or more"
        return f"Meets the protocol, with {size} for each condition."


class ExternalSummary(FrozenModel):
    """What the user stated about a model that was evaluated without a truejepa checkpoint."""

    name: str
    training_episodes: tuple[str, ...] | None = Field(description="ids in the source; None if unknown")


class ContactExclusions(FrozenModel):
    """The scored episodes that have no contact masks, because a reference cannot be trusted."""

    episode_count: int
    scored_count: int = Field(description="held-out and seen episodes, including the excluded ones")
    reasons: dict[str, str] = Field(description="by episode id")


class Report(JsonFileModel):
    schema_version: Literal[1, 2, 3, 4, 5] = 5
    metrics: dict[str, Record]
    controls: dict[str, dict[str, Record]]
    breakdowns: dict[str, dict[str, Scores]] = Field(
        default_factory=dict, description="by axis, then by level"
    )
    verdict: Verdict
    training: Training | None = Field(description="None for an external model")
    provenance: Provenance
    federation: Federation | None = None
    benchmark: Benchmark | None = None
    external: ExternalSummary | None = None
    contact_exclusions: ContactExclusions | None = None


class JobStatus(JsonFileModel):
    """How a job of a sweep last ended."""

    state: JobState
    message: str = ""
    overrides: tuple[str, ...]
    settings_sha256: str


class Sample(NamedTuple):
    """One window's or episode's value. Its id is the same in every run on the same data."""

    metric: str
    sample_id: str
    episode: str
    group: str
    value: float


class SampleLog:
    """Rows in a temporary file, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", newline="", encoding="utf-8")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __iadd__(self, samples: Iterable[Sample]) -> Self:
        self._file.seek(0, os.SEEK_END)
        csv.writer(self._file).writerows(samples)
        return self

    def __iter__(self) -> Iterator[Sample]:
        self._file.seek(0)
        for metric, sample_id, episode, group, value in csv.reader(self._file):
            yield Sample(metric, sample_id, episode, group, float(value))


def write_samples(rows: Iterable[tuple[int, Sample]], path: Path) -> None:
    """`rows` are `(training seed, sample)` pairs."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["metric", "sample_id", "episode", "group", "seed", "value"])
        for seed, (metric, *names, value) in rows:
            writer.writerow([metric, *map(_escape_formula, names), seed, value])


def _escape_formula(name: str) -> str:
    """Prevent formula injection in spreadsheets: names come from users' directories."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
