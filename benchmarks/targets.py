"""`make target-results`: SIGReg against an EMA target and masking, on cluttered swipe-dot and on PushT.

Each data set is one sweep under outputs/target-results, whose finished jobs are not repeated. PushT is read
from $TRUEJEPA_TEST_DATA/pusht_demos. Arguments are further overrides, such as `hydra.launcher.parallel=8`.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import yaml
from common import ROOT, TRUEJEPA, print_table

from truejepa.report import CONFIG_YAML, REPORT_JSON, Report, get_value
from truejepa.reporting.terminal import format_number

OUTPUT_DIRECTORY = ROOT / "outputs/target-results"
SHARDS = OUTPUT_DIRECTORY / "shards"
COMMON_OVERRIDES = "seed=1,2,3", "trainer.max_steps=1000"
# Masking drops tokens of the ViT, so no variant has keypoints. A decoder would prevent collapse by itself.
DATA_SETS = {
    "swipe_dot": ["experiment=swipe_dot_clutter"],
    "pusht": [
        "experiment=recordings",
        f"data.source={SHARDS}",
        "model.keypoints=0",
        "model.depth=4",
        "model/decoder=none",
    ],
}
VARIANTS = [[], ["model/target=ema", "loss.sigreg_loss_weight=0", "loss.masked_prediction_loss_weight=0,1"]]
METRICS = {
    "state_probe_r2": "R²",
    "state_probe_margin": "Margin",
    "state_rollout_skill": "Rollout skill",
    "success_rate": "MPC success",
    "latent_std_pooled": "Latent std",
}


def describe_variant(run_directory: Path) -> str:
    config = yaml.safe_load((run_directory / CONFIG_YAML).read_text())
    masking = " and masking" * bool(config["loss"]["masked_prediction_loss_weight"])
    return ("EMA" if config["target"] else "SIGReg") + masking


def format_range(reports: list[Report], metric: str) -> str:
    values = [report.metrics[metric].value for report in reports]
    return " to ".join(dict.fromkeys(format_number(value) for value in (min(values), max(values))))


def print_results(sweep_directory: Path) -> None:
    by_variant: dict[str, list[Report]] = {}
    for path in sorted(sweep_directory.glob(f"*/{REPORT_JSON}"), key=lambda path: int(path.parent.name)):
        report = Report.read(path)
        by_variant.setdefault(describe_variant(path.parent), []).append(report)
    metrics = [name for name in METRICS if get_value(report.metrics, name) is not None]
    rows = []
    for variant, reports in by_variant.items():
        verdicts = Counter(report.verdict.status for report in reports)
        ranges = (format_range(reports, metric) for metric in metrics)
        rows.append([variant, *ranges, ", ".join(f"{count} {status}" for status, count in verdicts.items())])
    header = ["Variant", *map(METRICS.get, metrics), "Verdicts"]
    print_table(f"{sweep_directory.name}, on {report.training.device}: the range over seeds", header, rows)


def main() -> None:
    if not SHARDS.exists():
        source = Path(os.environ["TRUEJEPA_TEST_DATA"]) / "pusht_demos"
        subprocess.run([TRUEJEPA, "import", source, SHARDS, "--state", "data/state"], check=True)
    for name, data_set in DATA_SETS.items():
        sweep = [sys.executable, ROOT / "train.py", "-m", f"hydra.sweep.dir={OUTPUT_DIRECTORY / name}"]
        for variant in VARIANTS:
            command = [*sweep, *data_set, *variant, *COMMON_OVERRIDES, *sys.argv[1:]]
            subprocess.run(command, stdout=sys.stderr, check=True)
        print_results(OUTPUT_DIRECTORY / name)


if __name__ == "__main__":
    main()
