"""The W&B dashboard. Runs are grouped by sweep and recipe, so each line is the mean of a recipe's seeds."""

from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from truejepa.reporting.tracking import STEP

SCORES = "state_probe_r2", "contact_mse", "mask_iou", "skill_vs_identity", "latent_std_pooled"
# Each held-out score is shown with the control that it has to beat.
CONTROLLED = {
    "state_probe_r2": "random_encoder",
    "success_rate": "random_actions",
    "contact_mse": "persistence",
    "mask_iou": "persistence",
    "false_contact_rate": "persistence",
}


def build_dashboard(entity: str, project: str) -> workspaces.Workspace:
    sections: dict[str, list[Any]] = {
        "Decision": [
            panels.MediaBrowser(media_keys=["figures/forest_plot"]),
            panels.WeavePanelSummaryTable(table_name="tables/comparison"),
        ],
        "Held-out scores": [
            *(
                panels.BarPlot(title=name, metrics=[f"eval/{name}", f"{control}/{name}"])
                for name, control in CONTROLLED.items()
            ),
            panels.WeavePanelSummaryTable(table_name="tables/metrics"),
        ],
        "Validation": [panels.LinePlot(title=name, x=STEP, y=[f"val/{name}"]) for name in SCORES],
        "Losses": [
            panels.LinePlot(title="Total", x=STEP, y=["loss/total"], log_y=True),
            panels.LinePlot(title="Terms, unweighted", x=STEP, metric_regex="^loss/", log_y=True),
            panels.LinePlot(title="Fractions of the total", x=STEP, metric_regex="^share/"),
        ],
        "Pictures": [
            panels.MediaBrowser(media_keys=[key])
            for key in ("figures/touch_by_horizon", "figures/rollout_error", "rollouts/0")
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="truejepa",
        sections=[
            workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis=STEP),
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Metric("Group"), workspaces.Config("recipe")],
            pinned_columns=["summary:verdict/status", "summary:verdict/warnings"],
        ),
    )
