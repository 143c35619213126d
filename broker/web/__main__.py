"""The HTTP server's process. Only the supervisor starts it."""

import asyncio
import os

from tailrace.workers.api.control import join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # Import only now: compiling the kernels takes seconds, and the supervisor may die meanwhile.
    from tailrace._protocol.errors import InvalidSettingError
    from tailrace.broker.web.server import serve

    try:
        asyncio.run(serve(control, config))
    except InvalidSettingError as error:
        raise control.fail(error) from None
    os._exit(0)  # All is closed. Freeing its objects can outlast the supervisor's patience.


if __name__ == "__main__":
    main()
