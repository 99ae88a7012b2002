"""Figures of a run. Each kind of exhibit has one function that draws it and says how to read it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import singledispatch

import numpy as np

from truejepa.envs import wall
from truejepa.envs.swipe_dot import Paths
from truejepa.envs.task import Returns
from truejepa.evaluation.closed_loop import PATHS_DRAWN
from truejepa.evaluation.latents import ProbedStates
from truejepa.evaluation.rollout import RolloutErrors
from truejepa.models.checkpoint import Curves
from truejepa.protocols.online import RETURN
from truejepa.report import RANDOM_ENCODER, THRESHOLDS, Scores, group_by_policy
from truejepa.reporting.canvas import (
    BLUE,
    GREY,
    RED,
    YELLOW,
    Picture,
    create_panels,
    draw_paths,
    encode_png,
    get_colour,
)

CONTROL_COLOURS = {"persistence": GREY, "no_contact": YELLOW, "shuffled_actions": RED}
STATE_AXES_DRAWN = 6


def draw_learning_curves(curves: Curves) -> Picture:
    scores = [
        name
        for name in ("state_probe_r2", "latent_std_pooled", "skill_vs_identity", "contact_mse", "mask_iou")
        if f"val/{name}" in curves
    ]
    figure, (losses, shares, *every) = create_panels(2 + len(scores) + (RETURN in curves), width=2.9)
    if RETURN in curves:
        collected = every.pop()
        collected.plot(*_to_points(curves[RETURN]), color=BLUE, marker=".")
        collected.set(title="return of collected episodes", xlabel="step")
    for name, curve in curves.items():
        if name.startswith("loss/") and name != "loss/total":
            losses.semilogy(
                *_to_points(curve), label=name.removeprefix("loss/"), marker="." * (len(curve) < 20)
            )
        elif name.startswith("share/"):
            shares.plot(*_to_points(curve), marker="." * (len(curve) < 20))
    shares.set(title="shares of the total", xlabel="step", ylim=(0, 1))
    losses.set(title="training losses, unweighted", xlabel="step")
    figure.legend(frameon=False, loc="outside lower left", ncols=6)
    for axes, name in zip(every, scores, strict=True):
        steps, values = _to_points(curves[f"val/{name}"])
        axes.set(title=name, xlabel="step")
        if name == "state_probe_r2":
            axes.semilogy(steps, 1 - values, color=BLUE, marker=".")
            axes.set_title(f"1 − {name}")
        else:
            axes.plot(steps, values, color=BLUE, marker=".")
            if line := {"latent_std_pooled": THRESHOLDS.collapse_std, "skill_vs_identity": 1}.get(name):
                axes.axhline(line, color=RED, linestyle=":")
            axes.set_ylim(bottom=0)
    caption = (
        "Scores are on validation episodes. Dotted lines mark the collapse warning, and the skill of "
        "predicting that nothing changes."
    )
    caption = caption if scores else "The run ended before its first validation."
    return Picture("Learning curves", caption, encode_png(figure), shows_data=False)


def draw_touch_by_horizon(steps: Mapping[str, Scores]) -> Picture:
    names = list(dict.fromkeys(name for scores in steps.values() for name in scores.metrics))
    figure, every = create_panels(len(names), width=2.9)
    for axes, name in zip(every, names, strict=True):
        lines = defaultdict(list)
        for step, scores in steps.items():
            for model_name, records in group_by_policy(scores).items():
                if name in records and (value := records[name].value) is not None:
                    lines[model_name].append(
                        (int(step), value, *(records[name].confidence_interval or (value, value)))
                    )
        for model_name, points in lines.items():
            ahead, mean, low, high = np.array(sorted(points)).T
            colour = CONTROL_COLOURS.get(model_name, BLUE)
            axes.plot(ahead, mean, color=colour, marker=".", label=model_name if axes is every[0] else None)
            axes.fill_between(ahead, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel="steps ahead", ylim=(0, None))
        axes.set_title(name, parse_math=False)
    if every[0].lines:
        figure.legend(frameon=False, loc="outside lower left", ncols=4)
    caption = "Decoded open-loop rollouts on held-out episodes, with 95% intervals over episodes."
    return Picture("Touch by horizon", caption, encode_png(figure), shows_data=False)


@singledispatch
def draw(exhibit: object) -> Picture:
    raise TypeError(f"Register a function that draws {type(exhibit).__name__} with `draw.register`.")


@draw.register
def _draw_probed_states(exhibit: ProbedStates) -> Picture:
    mapping = exhibit.mapping
    indices = (mapping.gated_indices or range(len(mapping.axes)))[:STATE_AXES_DRAWN]
    figure, every = create_panels(len(indices) * len(exhibit.probed), width=2.4, height=2.6)
    pairs = [(model_name, index) for model_name in exhibit.probed for index in indices]
    for axes, (model_name, index) in zip(every, pairs, strict=True):
        axis, columns = mapping.axes[index], mapping.target_slices[index]
        name = axis.name + {"linear": "", "angle": " (cos, sin)", "quaternion": " (q qᵀ)"}[axis.kind]
        true, probed = exhibit.true[:, columns], exhibit.probed[model_name][:, columns]
        reach = np.ptp(true) or 1
        limits = true.min() - 0.15 * reach, true.max() + 0.15 * reach
        axes.scatter(true, probed, s=4, alpha=0.5, linewidths=0, color=get_colour(model_name))
        axes.plot(limits, limits, color="black", linewidth=0.5)
        axes.set(title=model_name, xlim=limits, ylim=limits, aspect="equal")
        axes.set_xlabel(f"true {name}", parse_math=False)
        axes.set_ylabel(f"probed {name}", parse_math=False)
    caption = "Each point is a held-out frame."
    if RANDOM_ENCODER in exhibit.probed:
        caption += " The control is the same encoder before training."
    return Picture("Probed against true state", caption, encode_png(figure))


@draw.register
def _draw_rollout_errors(exhibit: RolloutErrors) -> Picture:
    figure, (axes,) = create_panels(1, width=5)
    axes.plot(exhibit.frames_ahead, exhibit.model, marker="o", color=BLUE, label="model")
    axes.plot(exhibit.frames_ahead, exhibit.identity, marker="o", color=GREY, label="hold the last latent")
    axes.set(xlabel="frames ahead", ylabel="latent MSE", xticks=exhibit.frames_ahead, ylim=(0, None))
    axes.legend(frameon=False)
    caption = (
        "Open-loop rollouts on held-out episodes. The scale is the model's own: compare only the two lines."
    )
    return Picture("Rollout error", caption, encode_png(figure), shows_data=False)


@draw.register
def _draw_paths(exhibit: Paths) -> Picture:
    figure, every = create_panels(len(exhibit.positions), width=4.2, height=4.3)
    for axes, (model_name, positions) in zip(every, exhibit.positions.items(), strict=True):
        draw_paths(axes, positions[:PATHS_DRAWN], exhibit.goals, exhibit.tolerance)
        axes.set_title(model_name)
        for (left, top), (right, bottom) in wall.BLOCKS if exhibit.has_wall else ():
            axes.fill_between([left, right], max(top, 0), min(bottom, 1), color=GREY, linewidth=0)
    caption = (
        "True positions in the first episodes, from squares to discs. Blue reached its goal and red did not."
    )
    return Picture(exhibit.title, caption, encode_png(figure))


@draw.register
def _draw_returns(exhibit: Returns) -> Picture:
    figure, (axes,) = create_panels(1, width=5)
    for model_name, returns in exhibit.by_policy.items():
        axes.ecdf(returns, complementary=True, color=get_colour(model_name), label=model_name)
    axes.set(xlabel="return", ylabel="share of episodes with more")
    axes.legend(frameon=False)
    return Picture(
        "Returns", "Both policies play the same episodes. Further right is better.", encode_png(figure)
    )


def _to_points(curve: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(curve)), np.array(list(curve.values()))
