"""A worker process. Only the supervisor starts one."""

from workers.api.control import join_supervisor


def main() -> None:
    control, config = join_supervisor()
    # Only now, since loading the kernels can take seconds and the supervisor may die meanwhile.
    import asyncio

    from tailrace._errors import TailraceError
    from workers.worker import Worker

    async def serve() -> bool:
        cluster = None
        if config.settings.cluster_etcd:
            from workers.cluster.service import Cluster

            await (cluster := Cluster(config)).start()
        return await Worker(control, config, cluster).run()

    try:
        raise SystemExit(0 if asyncio.run(serve()) else 1)
    except TailraceError as error:
        raise control.fail(error) from None


if __name__ == "__main__":
    main()
