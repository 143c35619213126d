"""The users of one process. It passes their latencies and verdicts on."""

# Locust's event hooks have no types.
# mypy: allow-untyped-calls

from typing import Any

import gevent  # type: ignore[import-untyped]
from locust.env import Environment
from locust.runners import Runner

from loadtest.scenarios import tables
from loadtest.scenarios.ledger import BEGAN, FINISH, VERDICTS, Ledger
from loadtest.scenarios.plans import PLANS
from loadtest.scenarios.trial import Trial, Verdict

_PUBLISH_SECONDS = 0.25


class Crew:
    """Without a ledger in this process, verdicts go to the master's."""

    def __init__(self, environment: Environment, runner: Runner, ledger: Ledger | None) -> None:
        self._runner, self._ledger = runner, ledger
        self._trials: set[Trial] = set()
        self._unreported: list[Verdict] = []
        runner.register_message(FINISH, self._finish)
        environment.events.report_to_master.add_listener(self._add_verdicts)

    def run(self, trial: Trial, scenario: str) -> None:
        self._runner.send_message(BEGAN)
        self._trials.add(trial)
        work = gevent.spawn(trial.run, PLANS[scenario])
        while not work.ready():
            work.join(_PUBLISH_SECONDS)
            tables.publish(trial.meter, self._runner.stats, scenario)
        self._trials.remove(trial)
        if self._ledger:
            self._ledger.enter("local", work.get())
        else:
            self._unreported.append(work.get())

    def _finish(self, **_: object) -> None:
        for trial in self._trials:
            trial.stopping.set()

    def _add_verdicts(self, data: dict[str, Any], **_: object) -> None:
        # They travel with the statistics, so a master that has a verdict has its latencies too.
        data[VERDICTS], self._unreported = self._unreported, []
