"""Infers from a metric's name which direction is better."""

import re
from typing import Literal

Direction = Literal["lower", "higher"]

# The first of these that the data has is the primary metric, unless the user names one.
PRIMARY = "contact_mse", "tactile_mse", "state_probe_error", "success_rate", "return", "performance_score"
# Their scale depends on the encoder, and a collapsed encoder would score best.
LATENT_SCALE = "rollout_error", "identity_error", "goal_energy"
# The truth defines these only on windows with an event. The last is defined on all of the same windows.
CONTACT_METRICS = (
    "contact_mse",
    "mask_iou",
    "contact_f1",
    "contact_spearman",
    "onset_error_ms",
    "onset_recall",
    "onset_false_alarms",
    "false_contact_rate",
)
# Benchmark metrics, whose direction cannot be inferred from their words.
KNOWN: dict[str, Direction] = {
    "performance_score": "higher",
    "context_score": "higher",
    "final_score": "higher",
    "forward_transfer": "higher",
    "backward_transfer": "higher",
    "generalization_gap": "lower",
    "activation_sparsity": "higher",
}
WORDS: dict[Direction, str] = {
    "lower": "error err mse rmse mae loss lpips false",
    "higher": "iou f1 spearman recall precision accuracy success reward return psnr ssim r2 spl",
}
# With one of these the name may mean the opposite, as in `steps_to_success` or `error_free_rate`.
INVERTING_WORDS = (
    "neg negative minus inv inverse no non not free without to until before per time steps latency "
    "gain improvement reduction drop gap regret deficit delta diff change std var variance under below"
)


def infer_direction(metric: str) -> Direction | None:
    """None if no word of the name implies a direction, or if its words conflict."""
    if metric in KNOWN:
        return KNOWN[metric]
    words = set(re.split(r"[\W_]+", metric))
    matches = [direction for direction, keywords in WORDS.items() if words & set(keywords.split())]
    return matches[0] if len(matches) == 1 and not words & set(INVERTING_WORDS.split()) else None
