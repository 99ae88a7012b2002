"""`make study`, first part: how often each test claims a difference in simulated studies."""

import numpy as np
from common import print_table
from scipy import stats

from truejepa.progress import track
from truejepa.stats.paired import ALPHA, compute_crossed_difference, wilcoxon_p

TRIALS, WINDOWS = 10_000, 20
# Standard deviations, beside a window noise of 1.
EPISODE_EFFECT, GROUP_EFFECT, SEED_EFFECT = 0.7, 0.7, 0.5
# The true difference, seeds a side, and groups of three episodes. Without groups there are six episodes.
STUDIES = [(0, 3, 0), (0, 5, 0), (0, 3, 6), (0, 5, 6), (1.5, 3, 0), (1.5, 5, 0), (1.5, 5, 6)]


def claims(rng: np.random.Generator, delta: float, seeds: int, groups: int) -> np.ndarray:
    """Of truejepa with seeds paired and not, a t-test over episodes, and Wilcoxon's test over windows."""
    episodes = 3 * groups or 6
    episode = np.arange(episodes).repeat(WINDOWS)
    baseline, candidate = rng.normal(0, SEED_EFFECT, (2, seeds, 1)) + rng.normal(
        size=(2, seeds, len(episode))
    )
    candidate += delta + rng.normal(0, EPISODE_EFFECT, episodes)[episode]
    if groups:
        candidate += rng.normal(0, GROUP_EFFECT, groups)[episode % groups]
    unit = episode % groups if groups else episode
    ours = [
        compute_crossed_difference(baseline, candidate, unit, same_seeds=same).p_value
        for same in (True, False)
    ]
    deltas = (candidate - baseline).mean(axis=0)
    by_episode = stats.ttest_1samp(deltas.reshape(episodes, WINDOWS).mean(axis=1), 0)
    return np.less([*ours, by_episode.pvalue, wilcoxon_p(deltas)], ALPHA)


def main() -> None:
    rng, rows = np.random.default_rng(2027), []
    for delta, seeds, groups in track(STUDIES, "Simulating", len(STUDIES)):
        rates = np.mean([claims(rng, delta, seeds, groups) for _ in range(TRIALS)], axis=0)
        data = f"{groups} groups of 3 episodes" if groups else "6 episodes"
        rows.append([delta, data, seeds, *(f"{rate:.1%}" for rate in rates)])
    header = (
        "True difference",
        "Data",
        "Seeds a side",
        "truejepa, same seeds",
        "truejepa, other seeds",
        "t-test over episodes",
        "Wilcoxon over windows",
    )
    print_table("Studies in which a difference is claimed", header, rows)


if __name__ == "__main__":
    main()
