"""Chooses the leader among Nimbus instances.

The leader is whoever has an ephemeral record. Taking it raises the epoch in the same transaction,
and each of the leader's writes checks the epoch. So an instance that was frozen, and still believes
that it leads, finds every write refused.
"""

import logging

from pystorm.cluster.records import NimbusRecord
from pystorm.cluster.store import Change, Check, Store
from pystorm.cluster.tables import EPOCH_PATH, LEADER, Tables

logger = logging.getLogger("pystorm")


class Election:
    def __init__(self, store: Store, me: NimbusRecord) -> None:
        self._store = store
        self._tables = Tables(store)
        self._me = me
        self._epoch: int | None = None

    def leader(self) -> NimbusRecord | None:
        return self._tables.leader.get(LEADER)

    def fence(self) -> Check | None:
        """What the leader's writes must check, or None if this instance does not lead."""
        epoch = self._store.get(EPOCH_PATH)
        leads = self.leader() == self._me and epoch is not None and epoch.version == self._epoch
        return Check(EPOCH_PATH, self._epoch) if leads and self._epoch is not None else None

    def stand(self, fit: bool) -> None:
        """Be known to the others and, if `fit` and there is no leader, become it."""
        tables, me = self._tables, self._me
        if tables.nimbuses.get(me.address) != me:
            tables.commit(*tables.nimbuses.claim(me.address, me))
        # The epoch is read first: a rival that wins from here on raises it, and keeps its win.
        epoch, leader = self._store.get(EPOCH_PATH), self.leader()
        # This instance holds its port, so a leader at its address is a dead predecessor.
        if fit and not self.fence() and (leader is None or leader.address == me.address):
            raised = Change(EPOCH_PATH, me.id.encode(), epoch.version if epoch else None)
            tables.commit(raised, *tables.leader.claim(LEADER, me))
            self._epoch = epoch.version + 1 if epoch else 0
            logger.info("This Nimbus is now the leader.")
