"""The router process. Only the supervisor starts one."""

from workers.api.control import AddressInUse, join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # Only now, since loading numba takes a while and the supervisor may die meanwhile.
    import zmq

    from broker.front.station import first_keyring
    from broker.router.loop import Router
    from tailrace import StartupError

    try:
        router = Router(control, config, first_keyring(control, config))
    except zmq.ZMQError as cause:
        if cause.errno == zmq.EADDRINUSE:
            control.send(AddressInUse())
        error = StartupError(f"cannot listen on {config.settings.listen}: {cause}")
        raise control.fail(error) from None
    router.run()


if __name__ == "__main__":
    main()
