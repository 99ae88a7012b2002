"""What a study is, and what it measures."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np

from truejepa.files import JsonFileModel
from truejepa.frozen_model import FrozenModel
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.summary import Summary


class Trial(FrozenModel):
    """One policy or model under one condition, at one seed. Most values have a row for each episode."""

    who: str
    condition: str
    values: dict[str, Any]

    @classmethod
    def from_values(cls, who: str, condition: object, values: dict[str, Any]) -> Self:
        return cls(
            who=who, condition=str(condition), values={k: np.asarray(v).tolist() for k, v in values.items()}
        )


class StudyResult(JsonFileModel):
    """One study at one seed. It is stored, so that a stopped run resumes with the next one."""

    format_version: Literal[1] = 1
    settings_sha256: str
    seconds: float
    trials: tuple[Trial, ...]


class Trials:
    """One study over all seeds."""

    def __init__(self, study_results: Sequence[StudyResult]) -> None:
        self._by_seed = [
            {(t.who, t.condition): t.values for t in study_result.trials} for study_result in study_results
        ]

    def __getitem__(self, key: tuple[str, object, str]) -> np.ndarray:
        """`[model_name, condition, value]` is `(seeds, episodes)`."""
        model_name, condition, name = key
        return np.array([trials[model_name, str(condition)][name] for trials in self._by_seed])

    def get_first_seed(self, model_name: str, condition: object, name: str) -> np.ndarray:
        return np.array(self._by_seed[0][model_name, str(condition)][name])

    def list_conditions(self, model_name: str) -> list[str]:
        return [condition for trial_model, condition in self._by_seed[0] if trial_model == model_name]


class Study(FrozenModel):
    of_the_method: ClassVar[set[str]] = set()
    """Settings of the method. They do not change what the episodes measure."""

    @property
    @abstractmethod
    def task_names(self) -> Sequence[str]: ...

    def check(self, benchmark: BenchmarkContext) -> None:
        """Reject invalid settings early. Each of the study's tasks has been checked already."""

    @abstractmethod
    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]: ...

    @abstractmethod
    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None: ...


class StudyOfOneTask(Study):
    task: str

    @property
    def task_names(self) -> Sequence[str]:
        return [self.task]
