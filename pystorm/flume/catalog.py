"""The types that a configuration can name. A type's module is imported only when it is used."""

from importlib import import_module
from typing import Any

# Kind, then type: the class under pystorm.flume, and the last word of Flume's Java class.
TYPES: dict[str, dict[str, tuple[str, str]]] = {
    "source": {
        "exec": ("sources.exec:ExecSource", "ExecSource"),
        "taildir": ("sources.taildir:TaildirSource", "TaildirSource"),
        "spooldir": ("sources.spooldir:SpoolDirSource", "SpoolDirectorySource"),
        "netcat": ("sources.netcat:NetcatSource", "NetcatSource"),
        "avro": ("sources.avro:AvroSource", "AvroSource"),
        "http": ("sources.http:HttpSource", "HTTPSource"),
        "kafka": ("sources.kafka:KafkaSource", "KafkaSource"),
        "syslogtcp": ("sources.syslog:SyslogTcpSource", "SyslogTcpSource"),
        "syslogudp": ("sources.syslog:SyslogUdpSource", "SyslogUDPSource"),
    },
    "channel": {
        "memory": ("channels.memory:MemoryChannel", "MemoryChannel"),
        "file": ("channels.file:FileChannel", "FileChannel"),
    },
    "sink": {
        "avro": ("sinks.avro:AvroSink", "AvroSink"),
        "kafka": ("sinks.kafka:KafkaSink", "KafkaSink"),
        "hdfs": ("sinks.hdfs:HdfsSink", "HDFSEventSink"),
        "file_roll": ("sinks.rolling:FileRollSink", "RollingFileSink"),
        "collector": ("sinks.rolling:CollectorSink", ""),
        "logger": ("sinks.simple:LoggerSink", "LoggerSink"),
        "null": ("sinks.simple:NullSink", "NullSink"),
    },
    "selector": {
        "replicating": ("selectors:Replicating", "ReplicatingChannelSelector"),
        "multiplexing": ("selectors:Multiplexing", "MultiplexingChannelSelector"),
        "load_balancing": ("selectors:LoadBalancing", "LoadBalancingChannelSelector"),
    },
    "processor": {
        "failover": ("groups:Failover", "FailoverSinkProcessor"),
        "load_balance": ("groups:LoadBalance", "LoadBalancingSinkProcessor"),
    },
    "interceptor": {
        "timestamp": ("interceptors:Timestamp", "TimestampInterceptor"),
        "host": ("interceptors:Host", "HostInterceptor"),
        "static": ("interceptors:Static", "StaticInterceptor"),
        "remove_header": ("interceptors:RemoveHeader", "RemoveHeaderInterceptor"),
        "regex_filter": ("interceptors:RegexFilter", "RegexFilteringInterceptor"),
        "regex_extractor": ("interceptors:RegexExtractor", "RegexExtractorInterceptor"),
        "search_replace": ("interceptors:SearchReplace", "SearchAndReplaceInterceptor"),
        "python": ("interceptors:Python", ""),
    },
}


def type_named(kind: str, written: str) -> str | None:
    """Our name of the type that a file writes in any letter case, or as a Java class."""
    written = written.lower()
    if written.startswith("org.apache.flume."):
        java = written.removesuffix("$builder").rpartition(".")[2]
        return next((name for name, (_, of) in TYPES[kind].items() if of.lower() == java), None)
    return written if written in TYPES[kind] else None


def class_of(kind: str, name: str) -> Any:
    module, _, attribute = TYPES[kind][name][0].partition(":")
    return getattr(import_module(f"pystorm.flume.{module}"), attribute)
