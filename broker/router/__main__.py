"""The router process. Only the supervisor starts one."""

from tailrace.workers.api.control import AddressInUse, join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # Import only now: these take a while, and the supervisor may die meanwhile.
    import zmq

    from tailrace._protocol.errors import StartupError
    from tailrace.broker.router.loop import Router

    try:
        router = Router(control, config)
    except zmq.ZMQError as cause:
        if cause.errno == zmq.EADDRINUSE:
            control.send(AddressInUse())
        error = StartupError(f"cannot listen on {config.settings.listen}: {cause}")
        raise control.fail(error) from None
    router.run()


if __name__ == "__main__":
    main()
