"""The rounds. All methods go through each together, and a checkpoint follows, so any run resumes at one."""

import math
import time
from pathlib import Path

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment

from truejepa import signals
from truejepa.errors import CheckpointError, ConfigError
from truejepa.losses.anchor import AnchorLoss
from truejepa.models.checkpoint import Checkpoint
from truejepa.progress import console, track
from truejepa.protocols.experiment_config import ExperimentConfig, list_inactive_keys
from truejepa.protocols.federated.participant import RoundRequest, create_participants, pool_participants
from truejepa.protocols.federated.probe import PublicProbe
from truejepa.protocols.federated.scoring import compute_ranking_score
from truejepa.protocols.federated.server import Server
from truejepa.protocols.federated.session import FederatedSession
from truejepa.protocols.federated.settings import FederationSettings
from truejepa.protocols.federated.transport import FederatedTransport
from truejepa.report import CENTRAL, MODEL, NOT_PRIVATE, Federation, Round
from truejepa.training.progress_bar import COLUMNS, print_metrics
from truejepa.training.resume import find_resume_point

# The probe is compared by its hash, so that it may move.
MAY_CHANGE = "protocol.probe.source", "protocol.probe.sha256", "protocol.threads"
SHOWN = {
    **{name: COLUMNS[name] for name in ("val/state_probe_r2", "val/contact_mse")},
    "frame_drift_deg": "drift {:.1f}°",
    "update_norm": "update norm {:.3g}",
}


class Federated(FederationSettings):
    def check(self, job: ExperimentConfig) -> None:
        self.steps_by_round(job.trainer.max_steps)
        if self.probe.landmarks < (width := job.architecture.latent_dim):
            raise ConfigError(
                f"{self.probe.landmarks} landmarks cannot pin {width} dimensions. "
                "Raise protocol.probe.landmarks to model.latent_dim or more."
            )
        if "anchor" in job.terms:
            raise ConfigError("The federated protocol adds a term named anchor. Rename loss.anchor.")

    def __call__(self, job: ExperimentConfig, cluster: ClusterEnvironment) -> None:
        """Train, or go on training, and leave the result at the job's checkpoint."""
        torch.set_num_threads(self.threads)
        # All that is worth keeping is in the last round's checkpoint.
        with signals.raise_on_signal():
            _Run(self, job, cluster).finish()


class _Run:
    def __init__(
        self, settings: FederationSettings, job: ExperimentConfig, cluster: ClusterEnvironment
    ) -> None:
        self.settings, self.job, self.cluster = settings, job, cluster
        self.segments = settings.steps_by_round(job.trainer.max_steps)
        self.data = job.load_data()
        self.participants = create_participants(self.data, settings.participants)
        probe = PublicProbe.beside(self.data, settings.probe, job)
        self.session = FederatedSession(job, self.data, probe, job.trainer.get_device(cluster.local_rank()))
        start, count = self.session.initial_vector, len(self.participants)
        self.servers = [Server.starting(method, start, count) for method in settings.methods]
        self.run = job.describe(self.data, also_met=probe.episodes)
        self.rounds: list[Round] = []

    def finish(self) -> None:
        is_server, ignored = (
            self.cluster.global_rank() == 0,
            (*list_inactive_keys(self.session.objective), *MAY_CHANGE),
        )
        start, _ = find_resume_point(
            self.job.checkpoint, self.job.ckpt_path, self.run, ignored, can_extend=False
        )
        if start:
            self._restore(Checkpoint(start))
        transport = FederatedTransport(self.cluster)
        if is_server:
            self._print_run_summary(start)
            if start != self.job.checkpoint or len(self.rounds) < len(self.segments):
                self.job.record_config()
            if start and start != self.job.checkpoint:
                self._save()
        for number, steps in list(enumerate(self.segments, start=1))[len(self.rounds) :]:
            started = time.perf_counter()
            try:
                figures = self._run_round(number, transport)
            except signals.Stopped as stop:
                raise signals.Stopped(stop.number, f" in round {number}. Earlier rounds are saved") from None
            if is_server:
                self.rounds.append(
                    Round(step=steps.stop, seconds=time.perf_counter() - started, methods=figures)
                )
                self._save()
                self._print_round()

    def _run_round(self, number: int, transport: FederatedTransport) -> dict[str, dict[str, float]]:
        model, *others = self.servers
        figures = {MODEL: self._run_method(model, number, math.inf, transport)}
        if clip := self.settings.noise.clip:
            # Updates shrink with the learning rate. A bound that did not would drown the late ones in noise.
            steps, total = self.segments[number - 1], self.job.trainer.max_steps
            clip *= sum(self.job.optimizer.compute_lr_factor(step, total) for step in steps) / len(steps)
        else:
            largest = torch.tensor([figures[MODEL].get("update_norm", 0)], dtype=torch.float64)
            transport.broadcast(largest)
            clip = largest.item()
        return figures | {
            server.method.name: self._run_method(server, number, clip, transport) for server in others
        }

    def _run_method(
        self, server: Server, number: int, clip: float, transport: FederatedTransport
    ) -> dict[str, float]:
        """One method's part of a round. Only the first rank gets its figures."""
        for weights in server.models.values():
            transport.broadcast(weights)
        method = server.method
        order = RoundRequest(method, self.segments[number - 1], self._build_anchor(server, number), clip)
        everyone = [pool_participants(self.participants)] if method.name == CENTRAL else self.participants
        hosted = [index for index in range(len(everyone)) if transport.hosts(index)]
        turns = hosted if transport.rank else track(hosted, f"Round {number}, {method.name}", len(hosted))
        sent = {
            index: everyone[index].train(server.weights_for(index), order, self.session) for index in turns
        }
        if not (messages := transport.gather(sent, len(everyone))):
            return {}
        figures = server.close_round(messages, order.steps.start, self.session)
        # To score every local-only model in every round would cost more than all other scoring.
        if len(server.models) == 1 or number == len(self.segments):
            scores = [self.session.validate_weights(weights) for weights in server.models.values()]
            figures |= max(
                scores,
                key=lambda s: compute_ranking_score(s.get("val/state_probe_r2"), s.get("val/contact_mse")),
            )
        return figures

    def _build_anchor(self, server: Server, number: int) -> tuple[float, AnchorLoss] | None:
        anchor, session = self.settings.anchor, self.session
        if not server.method.is_anchored or number < anchor.first_round:
            return None
        shared = server.weights_for(0) if anchor.targets == "current" else session.initial_vector
        return anchor.weight, AnchorLoss(
            session.probe.landmarks, session.encode_landmarks(shared), anchor.per_step
        )

    def _print_run_summary(self, start: Path | None) -> None:
        settings, methods = self.settings, ", ".join(server.method.name for server in self.servers)
        self.job.print_run_summary(self.data, self.session.model, self.session.objective)
        console.print(
            f"Federation: {len(self.participants)} participants take {self.job.trainer.max_steps:,} steps "
            f"each in {settings.rounds} rounds, for each of {methods}.\n"
            f"Public probe: {settings.probe.landmarks} landmarks, SHA-256 {self.session.probe.sha256}."
        )
        if settings.noise.levels:
            console.print(NOT_PRIVATE)
        if settings.anchor.weight and settings.anchor.first_round > settings.rounds:
            console.print("Warning: the run ends before protocol.anchor.first_round.", style="yellow")
        if start:
            console.print(f"Going on after round {len(self.rounds)} of {start}.")

    def _print_round(self) -> None:
        last = self.rounds[-1]
        console.print(f"round {len(self.rounds)}/{len(self.segments)}, step {last.step}")
        for name, figures in last.methods.items():
            print_metrics(f"  {name:<{max(map(len, last.methods))}}", figures, SHOWN)
        if logger := self.job.logger:
            logger.log_metrics(last.logged(), step=last.step)
            logger.save()

    def _save(self) -> None:
        session, probe = self.session, self.session.probe
        weights = {name: vector for server in self.servers for name, vector in server.models.items()}
        federation = Federation(
            participants=tuple(participant.site for participant in self.participants),
            probe_source=probe.source,
            probe_sha256=probe.sha256,
            landmarks=self.settings.probe.landmarks,
            noise_levels={s.method.name: s.method.noise_level for s in self.servers if s.method.noise_level},
            rates={s.method.name: s.method.rate for s in self.servers if s.method.rate != 1},
            planned_rounds=len(self.segments),
            rounds=tuple(self.rounds),
        )
        session.steps, session.curves = self.rounds[-1].step, {}
        session.seconds = sum(result.methods[MODEL]["seconds"] for result in self.rounds)
        for result in self.rounds:
            for name, value in result.logged().items():
                session.curves.setdefault(name, {})[result.step] = value
        rivals = {name: session.to_state(vector) for name, vector in weights.items() if name != MODEL}
        session.load_weights(weights[MODEL])
        session.save(
            self.run,
            frame_count=self._count_frames(),
            world_size=self.cluster.world_size(),
            optimizer_states=[s.velocity if s.method.outer.momentum else None for s in self.servers],
            protocol_state={"federation": federation.model_dump(mode="json"), "rivals": rivals},
        )

    def _count_frames(self) -> int:
        """Of the model alone, over all participants."""
        job, anchor, done = (
            self.job,
            self.settings.anchor,
            list(zip(self.segments, self.rounds, strict=False)),
        )
        anchored = sum(len(steps) for steps, result in done if "loss/anchor" in result.methods[MODEL])
        landmark_frames = min(anchor.per_step, self.settings.probe.landmarks) * job.architecture.num_frames
        return len(self.participants) * (
            self.rounds[-1].step * job.frames_per_step + anchored * landmark_frames
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.federation
        if checkpoint.federation.probe_sha256 != self.session.probe.sha256:
            raise CheckpointError(
                f"{checkpoint.path} had another probe, from {checkpoint.federation.probe_source}. "
                "Restore that, or choose another hydra.run.dir."
            )
        contents, self.rounds = checkpoint.contents, list(checkpoint.federation.rounds)
        states = {MODEL: contents["state_dict"], **contents["truejepa"]["rivals"]}
        for server, velocity in zip(self.servers, contents["optimizer_states"], strict=True):
            server.models = {name: self.session.to_weights(states[name]) for name in server.models}
            server.velocity = server.velocity if velocity is None else velocity
