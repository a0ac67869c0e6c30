"""SASL and TLS."""

import logging
import random

import pytest

from pystorm import PystormError, Secret
from pystorm.connectors.kafka import KafkaBolt, KafkaSpout
from pystorm.testing import run
from support import Rows, chain, wait_for


@pytest.fixture
def login(security, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", security.password)
    return {
        "security_protocol": "SASL_SSL",
        "ssl_cafile": security.certificate,
        "sasl_plain_username": security.user,
        "sasl_plain_password": Secret.env("KAFKA_PASSWORD"),
    }


def there_and_back(kafka, client):
    topic, servers = kafka.topic(), kafka.addresses[client["security_protocol"]]
    run(chain(Rows([["a"]]), KafkaBolt(topic, servers, client_config=client)), timeout=30)
    spout = KafkaSpout(topic, servers, until_end=True, client_config=client)
    return [row.value for row in run(chain(spout), timeout=30)["source"]]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_sasl_over_tls(kafka, login, security, mechanism, caplog):
    caplog.set_level(logging.DEBUG)

    assert there_and_back(kafka, login | {"sasl_mechanism": mechanism}) == ["a"]
    assert security.password not in caplog.text


@pytest.mark.parametrize("secure", [True, False])
def test_answers_of_every_size_arrive_whole(kafka, login, secure):
    rng, topic = random.Random(1), kafka.topic()
    sizes = [10, 900_000, 900_000, 10, 65_000, 66_000, 300_000, 10, 900_000]
    values = [rng.randbytes(size) for size in sizes]
    for value in values:
        kafka.write(topic, [value])
    # Then the broker sends one batch at a time.
    client = {"max_partition_fetch_bytes": 1} | (login if secure else {})
    servers = kafka.addresses["SASL_SSL"] if secure else kafka.servers

    spout = KafkaSpout(topic, servers, format="bytes", until_end=True, client_config=client)
    assert [row.value for row in run(chain(spout), timeout=30)["source"]] == values


def test_a_client_certificate_with_a_locked_key(kafka, security, tmp_path):
    (phrase := tmp_path / "phrase").write_text("key-phrase\n")
    client = {
        "security_protocol": "SSL",
        "ssl_cafile": security.certificate,
        "ssl_certfile": security.certificate,
        "ssl_keyfile": security.folder / "locked",
    }

    assert there_and_back(kafka, client | {"ssl_password": Secret.file(phrase)}) == ["a"]
    with pytest.raises(PystormError, match="ssl_password, cannot be loaded"):
        there_and_back(kafka, client)


def test_a_wrong_password_is_named_as_the_cause_and_not_shown(kafka, login):
    with pytest.raises(PystormError, match="Invalid username or password") as raised:
        there_and_back(kafka, login | {"sasl_plain_password": "not-this-one"})

    assert "not-this-one" not in str(raised.value)


def test_a_user_without_permission_is_told_so(kafka, login):
    topic, client = kafka.topic(), login | {"sasl_plain_username": "guest"}
    spout = KafkaSpout(topic, kafka.addresses["SASL_SSL"], client_config=client)

    with pytest.raises(PystormError, match=f"{topic!r}: TOPIC_AUTHORIZATION_FAILED"):
        run(chain(spout), timeout=30)
    with pytest.raises(PystormError, match="TOPIC_AUTHORIZATION_FAILED"):
        there_and_back(kafka, client)


def test_a_certificate_that_is_not_trusted_is_refused(kafka, login):
    with pytest.raises(PystormError, match="certificate verify failed"):
        there_and_back(kafka, login | {"ssl_cafile": None})


def test_plain_text_to_a_tls_port_is_a_stall_that_points_at_the_protocol(kafka, cluster):
    cluster.submit("test", chain(KafkaSpout("any", kafka.addresses["SSL"])))

    wait_for(lambda: "security_protocol" in cluster.describe("test")["cause"])
