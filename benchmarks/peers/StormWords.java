import java.io.File;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.storm.LocalCluster;
import org.apache.storm.shade.org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.storm.shade.org.apache.zookeeper.server.ZooKeeperServer;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.*;
import org.apache.storm.topology.*;
import org.apache.storm.topology.base.*;
import org.apache.storm.tuple.*;

/**
 * The jobs of words.py, latency.py and words_shell.py on Apache Storm, chosen by the argument.
 * All tasks share this JVM, so nothing is serialised, and they leave their results in its statics.
 */
public class StormWords {
    static final CompletableFuture<String> REPORT = new CompletableFuture<>();
    static final Map<Integer, Map<String, long[]>> TALLIES = new ConcurrentHashMap<>();

    public static void main(String[] args) {
        int status = 1;
        try {
            run(args[0], Arrays.copyOfRange(args, 1, args.length));
            status = 0;
        } catch (Throwable error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(status);
    }

    static void run(String job, String[] program) throws Exception {
        boolean paced = job.equals("latency"), shell = job.equals("shell");
        var builder = new TopologyBuilder();
        builder.setSpout("lines", paced ? new Paced() : new Lines(shell));
        var split = builder.setBolt("split", shell ? new Script(program, "split") : new Split(paced));
        var count = builder.setBolt("count", shell ? new Script(program, "count") : new Count(paced));
        split.shuffleGrouping("lines");
        count.fieldsGrouping("split", new Fields("word"));
        if (shell) {
            split.allGrouping("lines", "end");
            count.allGrouping("split", "end");
        }
        cluster().submitTopology(job, tuning(paced, shell), builder.createTopology());

        System.out.println("\nBENCH " + REPORT.get());
        Path output = Path.of(System.getenv("BENCH_OUTPUT"));
        if (shell) {
            while (output.toFile().list().length == 0) Thread.sleep(5);
        } else {
            List<String> lines = new ArrayList<>();
            TALLIES.values().forEach(each -> each.forEach((word, n) -> lines.add(word + " " + n[0])));
            Files.write(output.resolve("counts"), lines);
        }
    }

    /** The best found for two cores. One task a stage beats two. */
    static Map<String, Object> tuning(boolean paced, boolean shell) {
        Map<String, Object> conf = new HashMap<>(Map.of(
            "topology.acker.executors", 1,
            "topology.max.spout.pending", 5000,
            "topology.shellbolt.max.pending", 5000,
            "topology.message.timeout.secs", 300,
            "topology.producer.batch.size", paced || shell ? 1 : 500,
            "topology.executor.receive.buffer.size", 1 << 18,
            "topology.bolt.wait.progressive.level2.count", 0,
            "topology.backpressure.wait.progressive.level2.count", 0,
            "topology.disable.loadaware.messaging", true,
            "topology.stats.sample.rate", 0.001));
        for (String kind : paced ? List.of("spout", "bolt") : List.<String>of()) {
            conf.put("topology." + kind + ".wait.strategy", "org.apache.storm.policy.WaitStrategyPark");
        }
        return conf;
    }

    /** With a ZooKeeper on loopback, which Storm's own would not be. */
    static LocalCluster cluster() throws Exception {
        File data = new File("zookeeper");
        var listener = ServerCnxnFactory.createFactory(new InetSocketAddress("127.0.0.1", 0), 0);
        listener.startup(new ZooKeeperServer(data, data, 2000));
        return new LocalCluster.Builder().withSupervisors(1).withPortsPerSupervisor(1)
            .withDaemonConf(Map.of(
                "storm.zookeeper.servers", List.of("127.0.0.1"),
                "storm.zookeeper.port", listener.getLocalPort(),
                "storm.local.hostname", "127.0.0.1",
                "nimbus.seeds", List.of("127.0.0.1"),
                "nimbus.monitor.freq.secs", 1))
            .build();
    }

    static long setting(String name) {
        return Long.parseLong(System.getenv("BENCH_" + name));
    }

    abstract static class Sentences extends BaseRichSpout {
        transient SpoutOutputCollector collector;
        long sent, startMillis;

        public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector given) {
            collector = given;
        }

        public void declareOutputFields(OutputFieldsDeclarer streams) {
            streams.declare(new Fields("line"));
            streams.declareStream("end", new Fields("marker"));
        }

        public void fail(Object id) {
            REPORT.completeExceptionally(new IllegalStateException("A tuple has failed."));
        }

        public void nextTuple() {
            try {
                next();
            } catch (Exception error) {
                REPORT.completeExceptionally(error);
            }
        }

        abstract void next() throws Exception;
    }

    static class Lines extends Sentences {
        final boolean sendsEnd;
        transient Deque<File> files;
        transient java.io.BufferedReader reader;
        long acked;

        Lines(boolean sendsEnd) {
            this.sendsEnd = sendsEnd;
        }

        void next() throws Exception {
            if (files == null) {
                startMillis = System.currentTimeMillis();
                files = new ArrayDeque<>(List.of(new File(System.getenv("BENCH_PARTS")).listFiles()));
            }
            String line = reader == null ? null : reader.readLine();
            if (line != null) {
                collector.emit(new Values(line), sent++);
            } else if (!files.isEmpty()) {
                reader = Files.newBufferedReader(files.pop().toPath());
            } else if (acked == sent && !REPORT.isDone()) {
                REPORT.complete("{\"start\": %de-3, \"end\": %de-3}".formatted(startMillis, System.currentTimeMillis()));
                if (sendsEnd) collector.emit("end", new Values(0));
            }
        }

        public void ack(Object id) {
            acked++;
        }
    }

    /** A sentence's id is when it was due, in nanoseconds from the first. */
    static class Paced extends Sentences {
        final long rate = setting("RATE"), opens = setting("WARMUP") * 1_000_000_000;
        final long closes = opens + setting("SECONDS") * 1_000_000_000;
        transient List<String> choices;
        transient SplittableRandom random;
        transient long[] waits;
        long zero;
        int measured;

        void next() throws Exception {
            if (choices == null) {
                choices = Files.readAllLines(Path.of(System.getenv("BENCH_INPUT")));
                random = new SplittableRandom(1);
                waits = new long[(int) (rate * closes / 1_000_000_000) + 1];
                zero = System.nanoTime();
            }
            long now = System.nanoTime() - zero, due = sent * 1_000_000_000 / rate;
            if (now < closes && due <= now) {
                sent++;
                collector.emit(new Values(choices.get(random.nextInt(choices.size()))), due);
            } else if (now >= closes && !REPORT.isDone()) {
                Arrays.sort(waits, 0, measured);
                REPORT.complete("{\"completed\": %d, \"failed\": 0, \"p50_ms\": %de-6, \"p99_ms\": %de-6}"
                    .formatted(measured, waits[measured / 2], waits[(int) (measured * 0.99)]));
            }
        }

        public void ack(Object due) {
            long now = System.nanoTime() - zero;
            if (opens <= now && now < closes) waits[measured++] = now - (Long) due;
        }
    }

    static class Split extends BaseRichBolt {
        final boolean wide;
        transient OutputCollector collector;

        Split(boolean wide) {
            this.wide = wide;
        }

        public void prepare(Map<String, Object> conf, TopologyContext context, OutputCollector given) {
            collector = given;
        }

        public void execute(Tuple line) {
            for (String word : line.getString(0).split(" ")) {
                collector.emit(line, wide ? new Values(word, 1) : new Values(word));
            }
            collector.ack(line);
        }

        public void declareOutputFields(OutputFieldsDeclarer streams) {
            streams.declare(wide ? new Fields("word", "count") : new Fields("word"));
        }
    }

    static class Count extends Split {
        transient Map<String, long[]> tally;

        Count(boolean emits) {
            super(emits);
        }

        public void prepare(Map<String, Object> conf, TopologyContext context, OutputCollector given) {
            collector = given;
            TALLIES.put(context.getThisTaskId(), tally = new HashMap<>());
        }

        public void execute(Tuple word) {
            long total = ++tally.computeIfAbsent(word.getString(0), key -> new long[1])[0];
            if (wide) collector.emit(word, new Values(word.getString(0), total));
            collector.ack(word);
        }
    }

    static class Script extends ShellBolt implements IRichBolt {
        Script(String[] program, String role) {
            super(program[0], "-EB", program[1], role, "1");
            changeChildCWD(false);
        }

        public void declareOutputFields(OutputFieldsDeclarer streams) {
            streams.declare(new Fields("word"));
            streams.declareStream("end", new Fields("marker"));
        }

        public Map<String, Object> getComponentConfiguration() {
            return Map.of();
        }
    }
}
