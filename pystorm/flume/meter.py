"""The bolt that stands for a channel in an agent's topology."""

from collections import Counter

from pystorm.flume.channels.channel import Channel
from pystorm.topology.components import Bolt
from pystorm.topology.tuples import Tuple

_EVERY_SECS = 0.5


class ChannelBolt(Bolt):
    """Batches go in and out of the channel on its neighbours' threads. This reports on them."""

    outputs = ["headers", "body"]

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._received = Counter[str]()
        self._delivered = 0

    def process(self, tup: Tuple) -> None:
        raise AssertionError("An agent's sources emit no tuples.")

    def attend(self, input_ended: bool) -> float:
        channel, metrics = self._channel, self.metrics
        received, delivered = channel.counts()
        for source, count in (received - self._received).items():
            self.report_counts(source, channel.name, executed=count, acked=count)
        if count := delivered - self._delivered:
            self.report_counts(self.component_name, emitted=count, transferred=count)
        self._received, self._delivered = received, delivered
        metrics.gauge("channel_size").set(channel.size)
        metrics.gauge("channel_capacity").set(channel.capacity)
        metrics.gauge("channel_fill_percent").set(100 * channel.size / channel.capacity)
        return _EVERY_SECS
