"""`tailrace cluster`."""

import time
from typing import Literal

import click

import tailrace
from broker.cli import options
from broker.cli.output import print_json, print_table, say
from tailrace._client.keys import Target
from tailrace._limits import format_bytes
from tailrace._values import ClusterDescription
from tailrace._wire import ChangeNode

_LOOK_SECONDS = 0.5
_SHOWN_PROBLEMS = 50
_node = click.argument("node", type=click.IntRange(0, 2**31 - 1))


@click.group()
def cluster() -> None:
    """See a cluster's nodes and logs, and take nodes out of it."""


def _describe(admin: tailrace.Admin) -> ClusterDescription:
    return admin._driver.run(admin._core.cluster())


def _change(
    admin: tailrace.Admin, node: int, action: Literal["drain", "resume", "remove", "declare_lost"]
) -> None:
    admin._driver.run(admin._core.change_node(ChangeNode(node, action)))


@cluster.command()
@options.as_json
@options.target
def status(as_json: bool, target: Target) -> None:
    """Print the nodes, and the logs that wait or are short of copies."""
    found = _describe(options.connect(target))
    if as_json:
        print_json(found)
        return
    print(
        f"Cluster {found.name}: etcd {'answers' if found.etcd_answers else 'DOES NOT ANSWER'}; "
        f"logs waiting: {found.waiting}; under-replicated: {found.under_replicated}\n"
    )
    rows = []
    for node in found.nodes:
        room = None if node.room_bytes is None else format_bytes(node.room_bytes)
        rows.append((node.id, node.url, node.rack, node.state, node.sequencers, node.copies, room))
    print_table(("node", "url", "rack", "state", "sequencers", "copies", "room"), rows, blank="")
    if problems := sorted(
        found.problems, key=lambda p: (p.state != "waiting", p.topic, p.partition)
    ):
        print()
        shown = [(p.topic, p.partition, p.state, p.detail) for p in problems[:_SHOWN_PROBLEMS]]
        print_table(("topic", "partition", "state", "why"), shown)
        if problems[_SHOWN_PROBLEMS:]:
            print("--json lists more.")


@cluster.command()
@_node
@click.option("--no-wait", is_flag=True, help="Do not wait until it has no copies.")
@click.option("--undo", is_flag=True, help="Let it take logs and copies again.")
@options.target
def drain(node: int, no_wait: bool, undo: bool, target: Target) -> None:
    """Move a node's sequencers and copies to the others."""
    admin, said = options.connect(target), None
    _change(admin, node, "resume" if undo else "drain")
    while not (no_wait or undo):
        found = _describe(admin)
        state = next((each for each in found.nodes if each.id == node), None)
        if state is None or state.state in ("up", "no lease"):
            raise click.ClickException(f"node {node} is not being drained any more")
        if state.state == "drained" or not (
            state.state == "draining" or state.copies or found.waiting
        ):
            say(f"Node {node} is drained. Stop it, and run 'tailrace cluster remove {node}'.")
            return
        if state.copies != said:
            say(f"Node {node} has {(said := state.copies)} copies left.")
        time.sleep(_LOOK_SECONDS)
    say(f"Node {node} is {'back in service' if undo else 'draining'}.")


@cluster.command()
@_node
@options.target
def remove(node: int, target: Target) -> None:
    """Forget a stopped node that has no copies."""
    _change(options.connect(target), node, "remove")
    say(f"Removed node {node}.")


@cluster.command("declare-lost")
@_node
@options.target
def declare_lost(node: int, target: Target) -> None:
    """Give up a stopped node's copies for good.

    What other nodes have too is repaired at once. Readers get a `lost` gap for the rest. Its data
    directory can never join again.
    """
    _change(options.connect(target), node, "declare_lost")
    say(f"Node {node} is declared lost.")
