"""What Nimbus and supervisors share: joining the cluster, and loops that outlast its faults."""

import logging
import threading
from collections.abc import Callable

from pystorm.cluster.keys import Keys, NoSecret, secret_file, store_secret
from pystorm.cluster.network import is_one_host
from pystorm.cluster.store import Conflict, Store, Unavailable
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import Settings

logger = logging.getLogger("pystorm")


def join_zookeeper(settings: Settings, may_found: bool) -> tuple[Store, Keys]:
    """Waits for ZooKeeper. A secret is made only where that cannot split a cluster in two."""
    from pystorm.cluster.zookeeper import ZooKeeperStore

    def connect(keys: Keys | None) -> ZooKeeperStore:
        complaints = Complaints("Waiting")
        while True:
            try:
                return ZooKeeperStore(settings, keys, wait_secs=2)
            except Unavailable as error:
                complaints.make(error)

    if not secret_file().exists() and (may_found or is_one_host(settings)):
        anonymous = connect(None)
        try:
            # A daemon beside this one may have founded the cluster a moment ago.
            if anonymous.has_cluster() and not secret_file().exists():
                raise NoSecret
        finally:
            anonymous.close()
        store_secret()
    keys = Keys()
    store = connect(keys)
    try:
        store.prepare()
    except PystormError:
        store.close()
        raise
    return store, keys


class Complaints:
    """Logs a fault when it starts or changes, and not on every retry."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._last: str | None = None

    def make(self, error: Exception) -> None:
        if str(error) != self._last:
            self._last = str(error)
            logger.warning(
                "%s: %s", self._prefix, error, exc_info=not isinstance(error, PystormError)
            )

    def clear(self) -> None:
        if self._last is not None:
            logger.info("%s: working again.", self._prefix)
        self._last = None


class Loop:
    """Calls `step` on a timer and when woken. A step that fails is simply taken again."""

    def __init__(self, name: str, step: Callable[[], None], secs: float) -> None:
        self._step = step
        self._secs = secs
        self._woken = threading.Event()
        self._closed = False
        self._complaints = Complaints(name)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.wake = self._woken.set
        self.start = self._thread.start

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            self._woken.clear()
            try:
                self._step()
                self._complaints.clear()
            except Conflict:
                pass  # Someone else has just written, and their write will wake this loop.
            except Exception as error:
                self._complaints.make(error)
            self._woken.wait(self._secs)
