"""What `comparison.json` holds."""

from typing import Literal

from pydantic import Field

from truejepa.comparison.directions import Direction
from truejepa.files import JsonFileModel
from truejepa.frozen_model import FrozenModel
from truejepa.report import Status
from truejepa.stats.intervals import Interval

COMPARISON_JSON = "comparison.json"

Conclusion = Literal["better", "worse", "undecided"]


class RequiredSamples(FrozenModel):
    """Sample sizes that would detect the observed difference. None where growing that alone would not."""

    seeds: int | None = Field(description="a side, on the same units")
    units: int | None = Field(description="with the same seeds")
    both: tuple[int, int] | None = Field(description="seeds and units, grown alike")


class Contrast(FrozenModel):
    """One candidate against the baseline on one metric. Differences are candidate minus baseline."""

    candidate: str
    metric: str
    delta: float | None = None
    confidence_interval: Interval | None = Field(default=None, description="95%, over units and seeds")
    p_value: float | None = None
    p_adjusted: float | None = None
    wilcoxon_p: float | None = Field(default=None, description="as if windows were independent")
    sample_size: int = Field(description="paired windows")
    conclusion: Conclusion = "undecided"
    direction: Direction | None = Field(description="which way is better")
    baseline_value: float | None = None
    candidate_value: float | None = None
    baseline_by_seed: tuple[float, ...] = ()
    candidate_by_seed: tuple[float, ...] = ()
    window_interval: Interval | None = Field(default=None, description="bootstrap over windows")
    unit: Literal["episode", "group"] = "episode"
    units: int = 0
    seeds: tuple[int, int] = Field(description="of the baseline and the candidate")
    unpaired: int
    no_event: int
    group_deltas: dict[str, float] = Field(default_factory=dict, description="where groups are too few")
    detectable_effect: float | None = None
    needs: RequiredSamples | None = None
    reach: str = ""


class Comparison(JsonFileModel):
    schema_version: Literal[1] = 1
    baseline: str
    primary_metric: str
    comparisons: tuple[Contrast, ...]
    sides: dict[str, tuple[str, ...]] = Field(description="each side's files of samples")
    verdicts: dict[str, tuple[Status, ...]] = Field(description="of each side's runs")
    controls: dict[str, float] = Field(description="of the primary metric, in the baseline's runs")
    notes: tuple[str, ...]
    recommendation: str

    @property
    def candidates(self) -> list[str]:
        return [name for name in self.sides if name != self.baseline]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(contrast.metric for contrast in self.comparisons))

    def get_contrasts(self, candidate: str) -> list[Contrast]:
        """The primary metric comes first."""
        return [contrast for contrast in self.comparisons if contrast.candidate == candidate]
