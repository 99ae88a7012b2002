"""Success weighted by path length, against true shortest paths."""

from collections.abc import Iterator

from truejepa.envs.swipe_dot import SPL_NOTES, Paths, SwipeDotTask
from truejepa.errors import ConfigError
from truejepa.evaluation.closed_loop import PATHS_DRAWN
from truejepa.metrics.agent import spl
from truejepa.models.heads import DistanceHead
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import LATENT_DISTANCE, MODEL, RANDOM_ACTIONS


class Navigation(StudyOfOneTask):
    """A model with a distance head also plays without it, by the plain distance between latents."""

    def check(self, benchmark: BenchmarkContext) -> None:
        if not isinstance(benchmark.live(self.task), SwipeDotTask):
            raise ConfigError(
                f"SPL needs true shortest paths, which {self.task} lacks. Choose a swipe-dot task."
            )

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        session = benchmark.trained(self.task)
        policies = {
            MODEL: session.build_agent(),
            LATENT_DISTANCE: session.build_agent(uses_head=False),
            RANDOM_ACTIONS: None,
        }
        if not isinstance(session.model.head, DistanceHead):
            del policies[LATENT_DISTANCE]
        with benchmark.world(benchmark.live(self.task)) as world:
            for model_name, policy in policies.items():
                outcomes = benchmark.play(world, policy, with_states=True)
                yield Trial.of(model_name, self.task, outcomes | {"states": outcomes["states"][:PATHS_DRAWN]})

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        task, tables = benchmark.live(self.task), {}
        assert isinstance(task, SwipeDotTask)
        for model_name in filter(trials.conditions, (MODEL, LATENT_DISTANCE, RANDOM_ACTIONS)):
            success, shortest, taken = (
                trials[model_name, self.task, k] for k in ("success", "shortest_path", "path_length")
            )
            tables[model_name] = spl(success, shortest, taken)
            rooms = ", with start and goal in different rooms" * task.wall
            summary.add(
                "spl",
                summary.mean(tables[model_name], f"{SPL_NOTES} On {self.task}{rooms}.", (0, 1)),
                model_name,
                tables[model_name],
            )
            notes = f"Share of those episodes that get within {task.tolerance} in {task.max_steps} steps."
            summary.add("navigation_success", summary.rate(success, notes), model_name, success)
            if model_name != MODEL:
                summary.test(f"spl, less that of {model_name}", tables[MODEL], tables[model_name])
        positions = {model_name: trials.first_seed(model_name, self.task, "states") for model_name in tables}
        goals = trials.first_seed(MODEL, self.task, "goal")
        summary.results.exhibits.append(
            Paths(positions, goals, task.tolerance, task.wall, f"Paths on {self.task}")
        )
