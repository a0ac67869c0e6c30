"""Apache Hive 4.1 in one JVM with no sockets, to compare answers and speed with. Not run in CI.

with Hive(folder) as hive:
    hive.run("SELECT 7 / 2, NULL")  # [["3.5", None]]
"""

import json
import re
import subprocess
from pathlib import Path

from maven import jars

_OPENED = ["net", "nio", "io", "lang", "lang.reflect", "util", "util.regex", "util.concurrent"]
_OPENED += ["util.concurrent.atomic"]
_FALSE = [
    "hive.metastore.schema.verification",
    "hive.metastore.try.direct.sql",
    "hive.exec.submit.local.task.via.child",
    "hive.stats.autogather",
    "hive.stats.column.autogather",
    "hive.query.results.cache.enabled",
    "hive.query.reexecution.enabled",
    "hive.materializedview.rewriting",
    "hive.scheduled.queries.executor.enabled",
]
_PROGRAM = """
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.*;
import java.util.*;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.metastore.api.FieldSchema;
import org.apache.hadoop.hive.ql.*;
import org.apache.hadoop.hive.ql.session.SessionState;

public class Oracle {
    public static void main(String[] args) throws Exception {
        PrintStream replies = System.out;
        System.setOut(System.err);
        HiveConf conf = new HiveConf();
        for (String setting : args) {
            String[] pair = setting.split("=", 2);
            System.setProperty(pair[0], pair[1]);
            conf.set(pair[0], pair[1]);
        }
        SessionState.start(conf);
        ObjectMapper json = new ObjectMapper();
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
        for (String line; (line = in.readLine()) != null; ) {
            Map<String, Object> reply = new HashMap<>();
            try {
                run(json.readValue(line, String.class), conf, reply);
            } catch (Throwable error) {
                reply.put("error", error.toString());
            }
            replies.println("REPLY " + json.writeValueAsString(reply));
            replies.flush();
        }
        System.exit(0);
    }

    static void run(String sql, HiveConf conf, Map<String, Object> reply) throws Exception {
        List<Object> rows = new ArrayList<>(), columns = new ArrayList<>();
        reply.put("rows", rows);
        reply.put("columns", columns);
        if (sql.startsWith("SET ")) {
            String[] pair = sql.substring(4).split("=", 2);
            conf.set(pair[0].trim(), pair[1].trim());
        } else if (sql.startsWith("ADD FILE ")) {
            SessionState.get().add_resource(SessionState.ResourceType.FILE, sql.substring(9));
        } else {
            try (IDriver driver = DriverFactory.newDriver(conf)) {
                driver.run(sql);
                List<FieldSchema> fields = driver.getSchema().getFieldSchemas();
                for (FieldSchema field : fields == null ? List.<FieldSchema>of() : fields) {
                    columns.add(List.of(field.getName(), field.getType()));
                }
                for (List<Object> some = new ArrayList<>(); driver.getResults(some); some.clear()) {
                    rows.addAll(some);
                }
            }
        }
    }
}
"""


class HiveError(Exception):
    pass


def _class_path():
    own = jars("org.apache.hive:hive-exec:4.1.0")
    others = [
        jars(
            "org.datanucleus:datanucleus-api-jdo:6.0.3",
            "org.datanucleus:datanucleus-rdbms:6.0.10",
            "org.datanucleus:javax.jdo:3.2.0-release",
            "org.antlr:antlr-runtime:3.5.2",
            "org.antlr:antlr4-runtime:4.9.3",
            "org.springframework:spring-jdbc:5.3.39",
            "com.fasterxml.jackson.core:jackson-databind:2.16.1",
        ),
        jars(
            *(
                f"org.apache.hadoop:hadoop-client-{part}:3.4.2"
                for part in ("minicluster", "api", "runtime")
            )
        ),
        jars("org.apache.tez:tez-dag:0.10.5", "org.apache.tez:tez-mapreduce:0.10.5"),
    ]
    chosen = {}
    for jar in [
        *own.glob("hive-exec-*"),
        *sorted(others[0].iterdir()),
        *sorted(others[1].iterdir()),
        *others[2].glob("tez-*"),
        *sorted(own.iterdir()),
    ]:
        clashes = jar.parent == own and re.match(r"hadoop-(?!yarn-registry)", jar.name)
        if not clashes and "reload4j" not in jar.name:
            chosen.setdefault(re.sub(r"-\d.*", "", jar.name), jar)
    return ":".join(map(str, chosen.values()))


class Hive:
    def __init__(self, folder, heap="1g", tuned=False):
        """Unless it is `tuned`, the JVM spends little time on compiling."""
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "Oracle.java").write_text(_PROGRAM)
        settings = dict.fromkeys(_FALSE, "false") | {
            "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:m;create=true",
            "datanucleus.schema.autoCreateAll": "true",
            "hive.execution.engine": "mr",
            "mapreduce.framework.name": "local",
            "hive.exec.counters.pull.interval": 30,
            "hive.optimize.sort.dynamic.partition.threshold": -1,
            "metastore.metadata.transformer.class": " ",
            "hive.metastore.warehouse.dir": folder / "warehouse",
            "hive.exec.scratchdir": folder / "scratch",
            "hive.exec.local.scratchdir": folder / "local",
            "hive.downloaded.resources.dir": folder / "resources",
            "hadoop.tmp.dir": folder / "tmp",
        }
        java = ["java", f"-Xmx{heap}", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8"]
        java += ["-XX:+UseParallelGC"] if tuned else ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        java += [f"--add-opens=java.base/java.{each}=ALL-UNNAMED" for each in _OPENED]
        arguments = [f"{key}={value}" for key, value in settings.items()]
        self.log = folder / "log"
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(
                [*java, "-cp", _class_path(), "Oracle.java", *arguments],
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.columns = []
        """The name and type of each column of the last result."""

    def run(self, sql):
        """The rows of one statement, as Hive prints them. The text NULL becomes None."""
        self.process.stdin.write(json.dumps(sql).encode() + b"\n")
        self.process.stdin.flush()
        for line in self.process.stdout:
            if line.startswith(b"REPLY "):
                reply = json.loads(line[6:])
                if "error" in reply:
                    raise HiveError(reply["error"])
                self.columns = reply["columns"]
                rows = (row.split("\t") for row in reply["rows"])
                return [[None if cell == "NULL" else cell for cell in row] for row in rows]
        raise AssertionError(f"Hive has stopped. See {self.log}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
