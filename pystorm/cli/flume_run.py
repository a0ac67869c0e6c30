"""Runs a Flume agent on a local cluster of threads, through reloads, until it is stopped."""

import logging
import time
from collections.abc import Callable, Collection, Sized
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pystorm.cli import local_runs
from pystorm.cli.options import Config
from pystorm.cli.signals import catch_signals
from pystorm.flume.agent import Agent, Unsaved
from pystorm.flume.plan import AgentPlan
from pystorm.local.cluster import LocalCluster
from pystorm.state.dead_letters import DeadLetters
from pystorm.topology.errors import NotAlive, PystormError
from pystorm.topology.settings import read_settings
from pystorm.worker.allocation import share_one_heap, tune_allocation

logger = logging.getLogger("pystorm.flume")

_LOOK_SECS = 0.25


class AgentCluster(LocalCluster):
    """What the UI's buttons mean for an agent."""

    killed = False

    def kill(self, name: str, *arguments: Any, **more: Any) -> None:
        self.killed = True

    def rebalance(self, name: str, *arguments: Any, **more: Any) -> None:
        raise PystormError("An agent runs in one process. Change its configuration file instead.")

    def remove(self, name: str) -> None:
        with suppress(NotAlive):
            super().kill(name, wait_secs=0)


def run_agent(
    plan: AgentPlan,
    file: Path,
    read: Callable[[], AgentPlan],
    poll_secs: float | None,
    ui: bool,
    config: Config,
) -> None:
    settings = read_settings(config)
    logging.getLogger().setLevel(settings.log_level.upper())
    tune_allocation()
    share_one_heap()
    DeadLetters(settings.state_store, plan.name).create()
    with ExitStack() as stack:
        stack.enter_context(local_runs.named(plan.name))
        cluster = stack.enter_context(AgentCluster(config=config))
        if ui:
            from pystorm.cli.ui import serve_local_ui

            serve_local_ui(config, cluster, stack)
        Runner(cluster, file, read, catch_signals()).run(plan, poll_secs or float("inf"))


class Runner:
    def __init__(
        self, cluster: AgentCluster, file: Path, read: Callable[[], AgentPlan], signals: Sized
    ) -> None:
        self._cluster, self._file, self._read = cluster, file, read
        self._signals = signals
        self.agent: Agent | None = None
        self._unsaved: Unsaved = {}
        self._text = b""

    def run(self, plan: AgentPlan, poll_secs: float) -> None:
        try:
            self.start(plan)
            poll_at = time.monotonic() + poll_secs
            while not self._signals and not self._cluster.killed:
                with suppress(TimeoutError):
                    self._cluster.wait(plan.name, min(_LOOK_SECS, poll_secs))
                if time.monotonic() >= poll_at:
                    plan = self.reload(plan)
                    poll_at = time.monotonic() + poll_secs
            self.stop()
        finally:
            self._close()

    def stop(self) -> None:
        assert self.agent
        logger.info("Agent %r is stopping.", self.agent.plan.name)
        self._stop(self.agent.channels)
        if lost := sum(len(piece.events) for each in self._unsaved.values() for piece in each):
            raise PystormError(
                f"{lost} undelivered events could not be saved. Those from files or Kafka will be "
                "read again, and the others are lost."
            )

    def start(self, plan: AgentPlan) -> None:
        agent = self.agent = Agent(plan, self._file)
        agent.open(self._unsaved)
        self._cluster.submit(plan.name, agent.topology())
        while not agent.started and not self._signals:
            with suppress(TimeoutError):
                self._cluster.wait(plan.name, 0.01)
        logger.info("Agent %r has started.", plan.name)

    def _stop(self, drained: Collection[str]) -> None:
        agent, signals = self.agent, len(self._signals)
        assert agent
        # A paused source is not called, and so would not hear that it is to stop.
        self._cluster.activate(agent.plan.name)
        agent.stop_sources()

        def hurried() -> bool:
            return len(self._signals) > signals

        agent.drain(drained, hurried)
        agent.stop_sinks(hurried)
        self._close()

    def _close(self) -> None:
        """The sources are closed last, as they then store positions past what has been saved."""
        agent, self.agent = self.agent, None
        if agent:
            try:
                for name, pieces in agent.close().items():
                    self._unsaved.setdefault(name, []).extend(pieces)
            finally:
                self._cluster.remove(agent.plan.name)

    def reload(self, running: AgentPlan) -> AgentPlan:
        """Returns the plan that runs afterwards."""
        try:
            if self._text == (text := self._file.read_bytes()):
                return running
            self._text = text
            plan = self._read()
        except Exception as error:
            logger.error("%s is not reloaded, and the agent runs as before. %s", self._file, error)
            return running
        if plan == running:
            return running
        logger.info("%s has changed. Reloading.", self._file)
        for warning in plan.warnings:
            logger.warning("%s", warning)
        assert self.agent
        left = [self.agent.channels[name] for name in self.agent.channels_left_by(plan)]
        self._stop([channel.name for channel in left])
        for channel in left:
            if channel.size:
                logger.warning(
                    "Channel %r has been removed or moved. Its events wait until it is back.",
                    channel.name,
                )
        try:
            self.start(plan)
        except Exception as error:
            logger.error("%s cannot start, so the agent runs as before. %s", self._file, error)
            self._close()
            self.start(running)
            return running
        return plan
