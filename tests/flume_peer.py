"""A real Apache Flume agent, from Maven, as a process."""

from daemons import Daemon
from maven import jars
from support import wait_for

ARTIFACTS = (
    "org.apache.flume:flume-ng-node:1.11.0",
    "org.apache.flume.flume-ng-sinks:flume-hdfs-sink:1.11.0",
    "org.apache.flume.flume-ng-sources:flume-taildir-source:1.11.0",
    "org.slf4j:slf4j-simple:1.7.36",
)
_HADOOP = [f"org.apache.hadoop:hadoop-client-{part}:3.4.2" for part in ("api", "runtime")]
QUICK_JVM = "-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"


class Flume(Daemon):
    """Runs the agent `name` of the properties `text` in `folder`, which is also its home.

    `start()` returns once every source has started. `QUICK_JVM` suits tests, not benchmarks.
    """

    def __init__(self, folder, name, text, jvm=QUICK_JVM):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "flume.conf").write_text(text)
        keys = dict(map(str.strip, line.partition("=")[::2]) for line in text.splitlines())
        self._sources = len(keys[f"{name}.sources"].split())
        path = ":".join(f"{jars(*each)}/*" for each in (ARTIFACTS, _HADOOP))
        java = ["java", *jvm, f"-Duser.home={folder}", "-cp", path]
        agent = ["org.apache.flume.node.Application", "-n", name, "-f", "flume.conf"]
        super().__init__([*java, *agent, "--no-reload-conf"], folder / "log")

    def start(self):
        self.log.write_text("")
        super().start()
        # Given a bad configuration it only logs, and idles.
        try:
            wait_for(lambda: self._started() or self.process.poll() is not None, 60)
        finally:
            if not self._started():
                self.stop()
                raise AssertionError(f"Flume did not start:\n{self.output()[-5000:]}")
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def _started(self):
        return self.output().count("Component type: SOURCE, name:") >= self._sources
