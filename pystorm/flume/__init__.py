"""Log collection: runs an Apache Flume configuration as a topology."""
