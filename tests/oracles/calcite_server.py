"""Apache Calcite 1.42 in one JVM with no sockets, over one table `T`. Not run in CI."""

import json
import subprocess
from pathlib import Path

from maven import jars

_PROGRAM = """
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.*;
import java.sql.*;
import java.util.*;
import org.apache.calcite.*;
import org.apache.calcite.avatica.util.DateTimeUtils;
import org.apache.calcite.jdbc.CalciteConnection;
import org.apache.calcite.linq4j.*;
import org.apache.calcite.rel.RelNode;
import org.apache.calcite.rel.core.Project;
import org.apache.calcite.rel.type.*;
import org.apache.calcite.rex.*;
import org.apache.calcite.schema.*;
import org.apache.calcite.schema.impl.AbstractTable;
import org.apache.calcite.sql.type.SqlTypeName;
import org.apache.calcite.tools.*;

public class Oracle extends AbstractTable implements ScannableTable {
    static Map<String, String> columns;
    static List<Object[]> all = new ArrayList<>();

    public RelDataType getRowType(RelDataTypeFactory types) {
        RelDataTypeFactory.Builder row = types.builder();
        columns.forEach((name, type) -> (type.equals("DECIMAL")
            ? row.add(name, SqlTypeName.DECIMAL, 6, 2)
            : row.add(name, SqlTypeName.valueOf(type))).nullable(true));
        return row.build();
    }

    public Enumerable<Object[]> scan(DataContext context) { return Linq4j.asEnumerable(all); }

    static Object cell(String type, String text) {
        return text == null ? null : switch (type) {
            case "INTEGER", "DATE" -> (Object) Integer.valueOf(text);
            case "BIGINT", "TIMESTAMP" -> Long.valueOf(text);
            case "DOUBLE" -> Double.valueOf(text);
            case "DECIMAL" -> new java.math.BigDecimal(text);
            case "BOOLEAN" -> Boolean.valueOf(text);
            default -> text;
        };
    }

    static Object rows(PreparedStatement statement) {
        try (ResultSet result = statement.executeQuery()) {
            List<Object> rows = new ArrayList<>();
            while (result.next()) {
                List<String> row = new ArrayList<>();
                for (int i = 1; i <= result.getMetaData().getColumnCount(); i++) {
                    row.add(result.getString(i));
                }
                rows.add(row);
            }
            return rows;
        } catch (Throwable error) {
            return error.toString();
        }
    }

    // Each expression is compiled by itself, without the optimizer, and run on each row.
    static List<Object> evaluate(SchemaPlus schema, String sql) throws Exception {
        // This setting leaves the shorter literals of a CASE unpadded, as we do.
        Planner planner = Frameworks.getPlanner(Frameworks.newConfigBuilder().defaultSchema(schema)
            .typeSystem(new RelDataTypeSystemImpl() {
                public boolean shouldConvertRaggedUnionTypesToVarying() { return true; }
            }).build());
        RelNode plan = planner.rel(planner.validate(planner.parse(sql))).rel;
        RexNode value = ((Project) plan).getProjects().get(0);
        RexExecutable program = RexExecutorImpl.getExecutable(
            plan.getCluster().getRexBuilder(), List.of(value), plan.getInput(0).getRowType());
        List<Object> reply = new ArrayList<>();
        for (Object[] row : all) {
            program.setDataContext(DataContexts.of(Map.of("inputRecord", row)));
            try {
                Object found = program.execute()[0];
                String text = found == null ? null : switch (value.getType().getSqlTypeName()) {
                    case DATE -> DateTimeUtils.unixDateToString((Integer) found);
                    case TIMESTAMP -> DateTimeUtils.unixTimestampToString((Long) found);
                    default -> found.toString();
                };
                reply.add(List.of(Collections.singletonList(text)));
            } catch (Throwable error) {
                reply.add(error.toString());
            }
        }
        return reply;
    }

    public static void main(String[] args) throws Exception {
        ObjectMapper json = new ObjectMapper();
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
        columns = json.readValue(in.readLine(), LinkedHashMap.class);
        for (String[] texts : json.readValue(in.readLine(), String[][].class)) {
            List<Object> row = new ArrayList<>();
            for (String type : columns.values()) row.add(cell(type, texts[row.size()]));
            all.add(row.toArray());
        }
        Connection connection = DriverManager.getConnection("jdbc:calcite:");
        SchemaPlus schema = connection.unwrap(CalciteConnection.class).getRootSchema();
        schema.add("T", new Oracle());
        for (String line; (line = in.readLine()) != null; ) {
            List<?> request = json.readValue(line, List.class);
            String sql = (String) request.get(0);
            boolean byRow = (Boolean) request.get(1);
            List<Object> reply;
            try {
                reply = byRow ? evaluate(schema, sql)
                    : List.of(rows(connection.prepareStatement(sql)));
            } catch (Throwable error) {
                reply = Collections.nCopies(byRow ? all.size() : 1, "Refused: " + error);
            }
            System.out.println(json.writeValueAsString(reply));
        }
    }
}
"""
_TYPES = {"int32": "INTEGER", "int64": "BIGINT", "string": "VARCHAR", "bool": "BOOLEAN"}
_TYPES |= {"double": "DOUBLE", "decimal128(6, 2)": "DECIMAL"}
# Calcite holds these as days and as milliseconds.
_MOMENTS = {
    "date32[day]": ("DATE", "date32", "int32"),
    "timestamp[us]": ("TIMESTAMP", "timestamp[ms]", "int64"),
}


class Calcite:
    def __init__(self, folder, table):
        Path(folder, "Oracle.java").write_text(_PROGRAM)
        java = [
            "java",
            "-Xmx400m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Duser.timezone=UTC",
            "-Dfile.encoding=UTF-8",
        ]
        self.process = subprocess.Popen(
            [*java, "-cp", f"{jars('org.apache.calcite:calcite-core:1.42.0')}/*", "Oracle.java"],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        types, texts = {}, []
        for name, column in zip(table.schema.names, table.columns, strict=True):
            types[name.upper()], *steps = _MOMENTS.get(str(column.type)) or [
                _TYPES[str(column.type)]
            ]
            for step in [*steps, "string"]:
                column = column.cast(step)
            texts.append(column.to_pylist())
        self._send(types)
        self._send(list(zip(*texts, strict=True)))

    def _send(self, value):
        self.process.stdin.write(json.dumps(value).encode() + b"\n")
        self.process.stdin.flush()

    def run(self, sql, by_row):
        """Rows of text, or an error's text: once for the table, or once for each of its rows."""
        self._send([sql, by_row])
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
