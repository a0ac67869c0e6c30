import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Runs each script whose path is a line of its input, in one JVM that stays warm. The clock starts
 * when the last statement has been planned and submitted.
 */
public final class FlinkSql {
    public static void main(String[] args) throws Exception {
        var paths = new BufferedReader(new InputStreamReader(System.in));
        for (String path; (path = paths.readLine()) != null; ) {
            var tables = TableEnvironment.create(settings(Path.of(path).getParent()));
            TableResult last = null;
            for (String statement : Files.readString(Path.of(path)).split(";")) {
                last = tables.executeSql(statement);
            }
            long start = System.nanoTime();
            last.await();
            double secs = (System.nanoTime() - start) / 1e9;
            System.gc();
            System.out.printf(Locale.ROOT, "BENCH %.3f%n", secs);
        }
        Runtime.getRuntime().halt(0);
    }

    static Configuration settings(Path folder) {
        return Configuration.fromMap(Map.ofEntries(
            Map.entry("parallelism.default", "2"),
            Map.entry("pipeline.object-reuse", "true"),
            Map.entry("state.backend.type", "hashmap"),
            Map.entry("execution.checkpointing.interval", "1s"),
            Map.entry("execution.checkpointing.dir", folder.resolve("checkpoints").toUri().toString()),
            Map.entry("restart-strategy.type", "none"),
            Map.entry("table.exec.mini-batch.enabled", "true"),
            Map.entry("table.exec.mini-batch.allow-latency", "1s"),
            Map.entry("table.exec.mini-batch.size", "50000"),
            Map.entry("table.optimizer.agg-phase-strategy", "TWO_PHASE"),
            Map.entry("table.local-time-zone", "UTC"),
            Map.entry("taskmanager.memory.managed.size", "512m"),
            Map.entry("io.tmp.dirs", folder.toString()),
            Map.entry("rest.address", "127.0.0.1"),
            Map.entry("rest.bind-address", "127.0.0.1"),
            Map.entry("jobmanager.rpc.address", "127.0.0.1"),
            Map.entry("jobmanager.bind-host", "127.0.0.1"),
            Map.entry("taskmanager.host", "127.0.0.1"),
            Map.entry("taskmanager.bind-host", "127.0.0.1")));
    }
}
