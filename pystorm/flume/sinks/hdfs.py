"""Flume's hdfs sink, which writes to a local folder just as well."""

from typing import Literal

from pystorm.flume.keys import BadArgument, Key, Keys, checking, millis, one_of, positive
from pystorm.flume.sinks.buckets import BucketSink, Rules
from pystorm.flume.sinks.escapes import Places, check_prefix, zone_named
from pystorm.flume.sinks.layouts import CODECS, SequenceFile, Text
from pystorm.flume.sinks.location import locate

_A_DAY = 86_400
_FILES_PER_BATCH = 64


def _codec(text: str) -> str:
    """Hadoop knows a codec by its class too."""
    name = text.lower().removeprefix("org.apache.hadoop.io.compress.").removesuffix("codec")
    return one_of(list(CODECS))("deflate" if name == "default" else name)


class HdfsSink(BucketSink):
    """Rolls files under `path`, whose escapes are filled in for each event."""

    keys = Keys(
        path="hdfs.path",
        file_prefix="hdfs.filePrefix",
        file_suffix="hdfs.fileSuffix",
        in_use_prefix="hdfs.inUsePrefix",
        in_use_suffix="hdfs.inUseSuffix",
        empty_in_use_suffix="hdfs.emptyInUseSuffix",
        roll_secs="hdfs.rollInterval",
        roll_size="hdfs.rollSize",
        roll_count="hdfs.rollCount",
        idle_secs="hdfs.idleTimeout",
        max_open_files=Key("hdfs.maxOpenFiles", positive),
        batch_size=Key("hdfs.batchSize", positive),
        file_type="hdfs.fileType",
        write_format="hdfs.writeFormat",
        codec=Key("hdfs.codeC", _codec),
        round="hdfs.round",
        round_value=Key("hdfs.roundValue", positive),
        round_unit="hdfs.roundUnit",
        time_zone="hdfs.timeZone",
        use_local_time="hdfs.useLocalTimeStamp",
        call_secs=Key("hdfs.callTimeout", millis),
        close_tries="hdfs.closeTries",
        retry_secs="hdfs.retryInterval",
        serializer=Key("serializer", also="hdfs.serializer"),
        append_newline=Key("serializer.appendNewline", also="hdfs.serializer.appendNewline"),
        tuning="*threadsPoolSize *rollTimerPoolSize *minBlockReplicas *txnEventMax",
        unsupported="*kerberosPrincipal *kerberosKeytab *proxyUser",
    )

    def __init__(
        self,
        path: str,
        *,
        file_prefix: str = "FlumeData",
        file_suffix: str = "",
        in_use_prefix: str | None = None,
        in_use_suffix: str = ".tmp",
        empty_in_use_suffix: bool = False,
        roll_secs: float = 30,
        roll_size: int = 1024,
        roll_count: int = 10,
        idle_secs: float = 0,
        max_open_files: int = 5000,
        batch_size: int = 10_000,
        file_type: Literal["SequenceFile", "DataStream", "CompressedStream"] = "SequenceFile",
        write_format: Literal["Writable", "Text"] = "Writable",
        codec: str | None = None,
        round: bool = False,
        round_value: int = 1,
        round_unit: Literal["second", "minute", "hour"] = "second",
        time_zone: str | None = None,
        use_local_time: bool = False,
        call_secs: float = 30,
        close_tries: int = 0,
        retry_secs: float = 180,
        serializer: Literal["TEXT"] = "TEXT",
        append_newline: bool = True,
    ) -> None:
        with checking("path"):
            self.root, folders = locate(path)
        with checking("file_prefix"):
            check_prefix(file_prefix)
        with checking("time_zone"):
            self._zone = zone_named(time_zone) if time_zone else None
        if round and not 0 < round_value <= (most := 24 if round_unit == "hour" else 60):
            raise BadArgument("round_value", f"must be from 1 to {most} for {round_unit}s.")
        if codec and codec not in CODECS:
            raise BadArgument("codec", f"must be one of {', '.join(CODECS)}.")
        if file_type == "DataStream" and codec:
            raise BadArgument(
                "codec", "needs the file type CompressedStream. Set that, or drop it."
            )
        if file_type == "CompressedStream" and not codec:
            raise BadArgument("codec", "is needed for a CompressedStream. Set it to gzip.")
        marks = {
            "file_suffix": file_suffix,
            "in_use_prefix": in_use_prefix or "",
            "in_use_suffix": in_use_suffix,
        }
        for argument, mark in marks.items():
            if set(mark) & set("/:\0"):
                raise BadArgument(argument, "is part of a file's name, so it cannot hold / or :.")
        self._pattern = f"{folders}/{file_prefix}"
        self._rounding = (round_value, round_unit) if round else (1, "second")
        self._use_local_time = use_local_time
        self._suffix = file_suffix or (CODECS[codec].suffix if codec else "")
        usual_prefix = "" if empty_in_use_suffix else "_"
        self.in_use_prefix = usual_prefix if in_use_prefix is None else in_use_prefix
        self.in_use_suffix = "" if empty_in_use_suffix else in_use_suffix
        # A batch is all or nothing, so it should not take longer than a stop can wait.
        self.batch_size = min(batch_size, _FILES_PER_BATCH * roll_count or batch_size)
        self.rules = Rules(
            roll_secs,
            roll_size,
            roll_count,
            idle_secs,
            max_open_files,
            call_secs or _A_DAY,
            close_tries if retry_secs else 1,
            retry_secs,
        )
        if file_type == "SequenceFile":
            self.layout = SequenceFile(write_format == "Text", codec)
        else:
            self.layout = Text(append_newline, codec)

    def places(self) -> Places:
        forbidden = ":" if self.root.startswith("hdfs://") else ""
        return Places(self._pattern, self._zone, self._rounding, self._use_local_time, forbidden)

    def name_parts(self, place: str, now_millis: int) -> tuple[str, str]:
        return f"{place}.", self._suffix
