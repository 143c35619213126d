"""Starts a module of the broker in a new interpreter.

`multiprocessing` is not used, because it would import the application's `__main__` again.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from tailrace._protocol.errors import StartupError


def require_linux() -> None:
    """Call this before importing the broker's modules, which fail to load on other systems."""
    if sys.platform != "linux":
        raise StartupError(
            f"the broker needs Linux, and this is {sys.platform}; run it on a Linux host, or in "
            "a container or WSL, and connect from here by its URL"
        )


def environment() -> dict[str, str]:
    """Return the variables of a process of the broker."""
    # The broker does no linear algebra, and each BLAS thread costs memory and start-up time.
    variables = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    variables.setdefault("TOKIO_WORKER_THREADS", "2")  # Else obstore takes one for each CPU.
    return variables


def launch(
    module: str, arguments: Sequence[str], descriptors: Sequence[int], *, new_session: bool = False
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=new_session,
    )
