"""The one verdict on a broker, for systemd's watchdog and for the health endpoints."""

import time

from broker.child import Child

_SUPERVISOR_STALLED_SECONDS = 10.0


class Health:
    """The supervisor keeps it up to date. Any thread may read it."""

    def __init__(self, fronts: list[Child], workers: list[Child]) -> None:
        self.serving = False
        """It has been ready once."""
        self.stopping = False
        self.allow_list_refused = False
        """The last reload failed, so an older one is in force."""
        self.checked_at = time.monotonic()
        """When the supervisor last made progress."""
        self._fronts = fronts
        self._workers = workers

    @property
    def children(self) -> list[Child]:
        return [*self._workers, *self._fronts]

    def _troubles(self) -> str:
        states = ((child.role, child.state) for child in self.children)
        return "; ".join(f"{role} is {state}" for role, state in states if state != "running")

    def why_not_alive(self) -> str:
        """Empty, unless a restart of the whole broker is called for if this lasts.

        One worker that crashes is no reason: the others would be down too.
        """
        if time.monotonic() - self.checked_at > _SUPERVISOR_STALLED_SECONDS:
            return "the supervisor is stalled"
        stalled = any(child.state == "stalled" for child in self.children)
        all_crash = all(worker.state == "crashing" for worker in self._workers)
        unreachable = any(front.state == "crashing" for front in self._fronts)
        return self._troubles() if stalled or all_crash or unreachable else ""

    def why_not_ready(self) -> str:
        """Empty while every partition is served."""
        if self.stopping or not self.serving:
            return "stopping" if self.stopping else "starting"
        return self._troubles()
