"""Enters a data directory in a cluster, or founds one, before any worker runs.

| The directory                    | Outcome                                                |
|----------------------------------|--------------------------------------------------------|
| is empty, and its node_id new    | it joins                                               |
| is empty, and its node is down   | it joins, and that node's old copies are gone for good |
| has a single node's topics       | it founds the cluster, if there is none                |
| has been in this cluster         | it comes back, unless it was replaced or is an old copy|

A refusal changes nothing, here or in etcd.
"""

import os
import time

import msgspec

from tailrace._errors import StartupError
from workers import catalog
from workers.api.data_directory import DataDirectory
from workers.api.roster import Node
from workers.api.settings import BrokerSettings
from workers.cluster import identity as identities
from workers.cluster.documents import Charter, Keys
from workers.cluster.etcd import Etcd
from workers.cluster.identity import Identity
from workers.cluster.ports import EtcdError, Stored, Transaction

LEASE_SECONDS = 3
_STARTING_SECONDS = 10
"""A node that has joined keeps its id this long, before it is live."""
_PATIENCE_SECONDS = 12.0
_RETRY_SECONDS = 0.1


class _NotYetError(StartupError):
    """The cause may pass within seconds."""


class _Joining:
    def __init__(self, directory: DataDirectory, settings: BrokerSettings) -> None:
        assert settings.node_id is not None
        self._directory = directory
        self._settings = settings
        self._id = settings.node_id
        self._etcd = Etcd(settings)
        self._keys = keys = Keys(settings.cluster_name)
        self._me = identities.load(directory) or Identity.new()
        self._topics = catalog.load(directory)
        self._node_key, self._live_key = f"{keys.nodes}{self._id}", f"{keys.live}{self._id}"
        self._starting_key = f"{keys.starting}{self._id}"
        self._gone_key = keys.gone + self._me.directory
        self._first_seen = time.monotonic()

    def attempt(self) -> None:
        keys, me = self._keys, self._me
        watched = [keys.charter, self._node_key, self._live_key, self._starting_key, self._gone_key]
        found = self._etcd.transact_now(Transaction(reads=watched)).found
        decode, encode = msgspec.json.decode, msgspec.json.encode
        charter = decode(found[keys.charter].value, type=Charter) if keys.charter in found else None
        old = decode(found[self._node_key].value, type=Node) if self._node_key in found else None
        self._check_directory(charter, old, found)
        self._check_id(old, found)
        puts = [(self._starting_key, me.directory.encode())]
        lease = self._etcd.grant_now(_STARTING_SECONDS)
        expects = [(key, found[key].revision if key in found else 0) for key in watched]
        claimed = self._etcd.transact_now(
            Transaction(expects, puts=puts, reads=[self._starting_key], lease=lease)
        )
        if not claimed.applied:
            raise _NotYetError("other nodes keep changing the cluster")
        expects[watched.index(self._starting_key)] = self._starting_key, claimed.revision
        puts = []
        if charter is None:
            charter = Charter(os.urandom(8).hex(), me.directory if self._has_logs() else None)
            puts += [(keys.charter, encode(charter)), keys.put_catalog(self._topics)]
        if old and old.directory != me.directory:
            puts.append((keys.gone + old.directory, b""))
        me.cluster, me.node, me.starts = charter.id, self._id, me.starts + 1
        node = Node(self._id, me.directory, self._settings.rack or "", starts=me.starts)
        if old and old.directory == me.directory:
            node = msgspec.structs.replace(old, rack=node.rack, starts=me.starts)
        identities.save(self._directory, me)
        puts.append((self._node_key, encode(node)))
        if not self._etcd.transact_now(Transaction(expects, puts=puts)).applied:
            raise _NotYetError("other nodes keep changing the cluster")
        me.joined = True
        identities.save(self._directory, me)

    def _has_logs(self) -> bool:
        """Of a single node. A node of a cluster has a copy of the cluster's catalog."""
        return not self._topics.in_cluster and bool(
            self._topics.topics or self._directory.partitions()
        )

    def _check_directory(
        self, charter: Charter | None, old: Node | None, found: dict[str, Stored]
    ) -> None:
        me, root = self._me, self._directory.root
        name = f"cluster {self._settings.cluster_name!r} at {self._settings.cluster_etcd}"
        start_over = "To add this machine as a new node, give it an empty directory"
        if me.joined and (charter is None or charter.id != me.cluster):
            raise StartupError(
                f"{root} belongs to another cluster ({me.cluster}) than {name} "
                f"({charter.id if charter else 'which does not exist'}); check cluster_etcd and "
                "cluster_name"
            )
        if charter is None:
            return
        charter.check_format()
        if not me.joined and self._has_logs() and charter.founder != me.directory:
            raise StartupError(
                f"{root} has a single node's topics, and only a cluster's first node can bring "
                f"those; {name} exists already. {start_over}"
            )
        if charter.founder not in (None, me.directory):
            raise _NotYetError(f"the first node of {name} has yet to take its topics in")
        if me.joined and me.node != self._id:
            raise StartupError(f"{root} belongs to node_id {me.node}, not {self._id}")
        if self._gone_key in found:
            raise StartupError(f"{root} was replaced, removed or declared lost. {start_over}")
        outdated = old and old.directory == me.directory and old.starts > me.starts
        if outdated or (me.joined and not self._directory.seals.is_dir()):
            raise StartupError(
                f"{root} is an old or partial copy of node {self._id}'s directory, and would pass "
                f"for all of it. {start_over}"
            )

    def _check_id(self, old: Node | None, found: dict[str, Stored]) -> None:
        starting = found.get(self._starting_key)
        taken = f"node_id {self._id} is in use by another node"
        if self._live_key in found:  # Perhaps by this one's last run, whose lease will end.
            waited = time.monotonic() - self._first_seen > 2 * LEASE_SECONDS
            raise (StartupError if waited else _NotYetError)(f"{taken}, at {old and old.url}")
        if starting and starting.value.decode() != self._me.directory:
            raise _NotYetError(f"{taken}, which is starting")


def join(directory: DataDirectory, settings: BrokerSettings) -> None:
    joining, deadline = _Joining(directory, settings), time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return joining.attempt()
        except (_NotYetError, EtcdError) as cause:
            if time.monotonic() > deadline:
                raise StartupError(f"cannot join the cluster: {cause}") from None
        time.sleep(_RETRY_SECONDS)
