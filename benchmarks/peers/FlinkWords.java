import java.nio.file.Files;
import java.util.*;
import java.util.concurrent.atomic.LongAccumulator;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.*;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.file.src.FileSource;
import org.apache.flink.connector.file.src.reader.TextLineInputFormat;
import org.apache.flink.core.fs.Path;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.util.Collector;

/** The job of words_stream.py on Flink's DataStream API, with state on the heap and no checkpoints. */
public class FlinkWords {
    static final List<String> TOTALS = Collections.synchronizedList(new ArrayList<>());
    static final LongAccumulator END = new LongAccumulator(Math::max, 0);
    static volatile long start;

    public static void main(String[] args) throws Exception {
        var conf = new Configuration();
        conf.setString("pipeline.object-reuse", "true");
        for (String key : List.of("rest.address", "rest.bind-address", "jobmanager.rpc.address",
                "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host")) {
            conf.setString(key, "127.0.0.1");
        }
        var flink = StreamExecutionEnvironment.createLocalEnvironment(Runtime.getRuntime().availableProcessors(), conf);
        var files = FileSource.forRecordStreamFormat(new TextLineInputFormat(), new Path(System.getenv("BENCH_PARTS")));
        flink.fromSource(files.build(), WatermarkStrategy.noWatermarks(), "lines")
            .flatMap(FlinkWords::split, Types.STRING)
            .keyBy(word -> word, Types.STRING)
            .process(new Tally())
            .sinkTo(new DiscardingSink<>());
        flink.execute();
        Files.write(java.nio.file.Path.of(System.getenv("BENCH_OUTPUT"), "counts"), TOTALS);
        System.out.printf("%nBENCH {\"start\": %de-3, \"end\": %de-3}%n", start, END.get());
        Runtime.getRuntime().halt(0);
    }

    static void split(String line, Collector<String> words) {
        if (start == 0) start = System.currentTimeMillis();
        for (String word : line.split(" ")) words.collect(word);
    }

    /** Its cells are changed in place, and read out by a timer at the end of the input. */
    public static class Tally extends KeyedProcessFunction<String, String, String> {
        transient ValueState<long[]> cell;

        public void open(OpenContext unused) {
            cell = getRuntimeContext().getState(new ValueStateDescriptor<>("cell", long[].class));
        }

        public void processElement(String word, Context context, Collector<String> unused) throws Exception {
            long[] seen = cell.value();
            if (seen != null) {
                seen[0]++;
            } else {
                cell.update(new long[] {1});
                context.timerService().registerEventTimeTimer(Long.MAX_VALUE);
            }
        }

        public void onTimer(long at, OnTimerContext context, Collector<String> unused) throws Exception {
            TOTALS.add(context.getCurrentKey() + " " + cell.value()[0]);
            END.accumulate(System.currentTimeMillis());
        }
    }
}
