"""The gateway process. Only the supervisor starts it."""

import asyncio
import sys

from tailrace.workers.api.control import join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # kio loads hypothesis wherever that is installed, which doubles the time to start.
    sys.modules["hypothesis"] = None  # type: ignore[assignment]
    # Import only now: compiling the kernels takes seconds, and the supervisor may die meanwhile.
    from tailrace._protocol.errors import InvalidSettingError
    from tailrace.broker.kafka.gateway import Gateway

    async def serve() -> None:
        await Gateway(control, config).run()

    try:
        asyncio.run(serve())
    except InvalidSettingError as error:
        raise control.fail(error) from None


if __name__ == "__main__":
    main()
