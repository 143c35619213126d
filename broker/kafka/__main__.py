"""The gateway process. Only the supervisor starts one."""

import asyncio

from workers.api.control import join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # Only now, since loading numba takes a while and the supervisor may die meanwhile.
    from broker.front.station import first_keyring
    from broker.kafka.gateway import Gateway
    from tailrace import InvalidSettingError

    async def serve() -> None:
        await Gateway(control, config, first_keyring(control, config)).run()

    try:
        asyncio.run(serve())
    except InvalidSettingError as error:
        raise control.fail(error) from None


if __name__ == "__main__":
    main()
