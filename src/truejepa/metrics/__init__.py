"""torchmetrics classes. `compute()` is NaN where a metric is undefined; `interval()` is at 95%."""

from truejepa.metrics.base import EpisodeMean, EpisodeMetric, SuccessRate
from truejepa.metrics.contact import ContactF1, ContactMSE, ContactSpearman, FalseContactRate, MaskIoU
from truejepa.metrics.drift import frame_drift_deg
from truejepa.metrics.latents import (
    EffectiveDim,
    EffectiveRank,
    LatentRms,
    LatentStdInput,
    LatentStdMean,
    LatentStdPooled,
    LatentStdTime,
)
from truejepa.metrics.lpips import LPIPS
from truejepa.metrics.onset import OnsetError, OnsetFalseAlarms, OnsetRecall
from truejepa.metrics.probe import Affine, LinearProbe, StateProbeR2
from truejepa.metrics.skill import SkillVsIdentity, StateRolloutSkill

__all__ = [
    "LPIPS",
    "Affine",
    "ContactF1",
    "ContactMSE",
    "ContactSpearman",
    "EffectiveDim",
    "EffectiveRank",
    "EpisodeMean",
    "EpisodeMetric",
    "FalseContactRate",
    "LatentRms",
    "LatentStdInput",
    "LatentStdMean",
    "LatentStdPooled",
    "LatentStdTime",
    "LinearProbe",
    "MaskIoU",
    "OnsetError",
    "OnsetFalseAlarms",
    "OnsetRecall",
    "SkillVsIdentity",
    "StateProbeR2",
    "StateRolloutSkill",
    "SuccessRate",
    "frame_drift_deg",
]
