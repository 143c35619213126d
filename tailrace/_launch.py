"""Starts a module of the broker in a new interpreter.

Never by `multiprocessing`: that would import the application's `__main__`, and applications often
have a `workers.py` or a `broker.py` that would hide ours.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_INSTALLED_IN = str(Path(__file__).parents[1])


def launch(
    module: str,
    arguments: Sequence[str],
    descriptors: Sequence[int],
    *,
    new_session: bool = False,
    defaults: Mapping[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """`defaults` are variables that hold unless the environment sets them."""
    # The broker does no linear algebra, and each BLAS thread costs memory and start-up time.
    environment = {**(defaults or {}), **os.environ, "OPENBLAS_NUM_THREADS": "1"}
    environment.setdefault("TOKIO_WORKER_THREADS", "2")  # Else obstore takes one for each CPU.
    if path := environment.get("PYTHONPATH"):  # -P keeps out the current folder, but not this.
        environment["PYTHONPATH"] = os.pathsep.join((_INSTALLED_IN, path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=new_session,
    )
