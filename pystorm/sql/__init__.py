"""One planner and three dialects: Storm SQL on streams, Drill on Kafka, Hive on files."""
