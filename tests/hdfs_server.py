"""A real HDFS, one NameNode and one DataNode in one JVM, on loopback."""

from daemons import Daemon, free_port
from maven import jars
from support import wait_for

_PARTS = ["minicluster", "api", "runtime"]
_QUICK_JVM = "-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"
_PROGRAM = """
import java.io.File;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;

public class Hdfs {
    public static void main(String[] args) throws Exception {
        Configuration conf = new Configuration();
        for (int i = 2; i < args.length; i++) {
            conf.set(args[i].split("=")[0], args[i].split("=")[1]);
        }
        File data = new File("data").getAbsoluteFile();
        new MiniDFSCluster.Builder(conf, data)
            .nameNodePort(Integer.parseInt(args[0]))
            .nameNodeHttpPort(Integer.parseInt(args[1]))
            .checkDataNodeAddrConfig(true)
            .format(!data.exists())
            .build()
            .waitActive();
        System.out.println("HDFS is up");
        Thread.currentThread().join();
    }
}
"""


class Hdfs(Daemon):
    """Killed and started again, it has the same ports and data."""

    def __init__(self, folder, jvm=_QUICK_JVM):
        lib = jars(*(f"org.apache.hadoop:hadoop-client-{part}:3.4.2" for part in _PARTS))
        (folder / "Hdfs.java").write_text(_PROGRAM)
        self.port = free_port()
        self.url = f"hdfs://127.0.0.1:{self.port}"
        settings = {
            "dfs.datanode.address": f"127.0.0.1:{free_port()}",
            "dfs.datanode.http.address": f"127.0.0.1:{free_port()}",
            "dfs.datanode.ipc.address": f"127.0.0.1:{free_port()}",
            "dfs.datanode.http.internal-proxy.port": free_port(),
            "dfs.heartbeat.interval": 1,
            "hadoop.tmp.dir": folder / "tmp",
        }
        java = ["java", *jvm]
        arguments = [self.port, free_port(), *(f"{key}={value}" for key, value in settings.items())]
        super().__init__([*java, "-cp", lib / "*", "Hdfs.java", *arguments], folder / "log")

    def start(self):
        self.log.write_text("")
        super().start()
        wait_for(lambda: "HDFS is up" in self.output() or self.process.poll() is not None, 100)
        assert self.process.poll() is None, self.output()
        return self
