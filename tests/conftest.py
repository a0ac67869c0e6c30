import subprocess
from types import SimpleNamespace

import pytest

from hdfs_server import Hdfs
from kafka_broker import Broker
from pystorm import LocalCluster


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's own settings or state."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PYSTORM_HOME", str(path))
    monkeypatch.setenv("HOME", str(path))
    return path


@pytest.fixture
def cluster():
    with LocalCluster() as running:
        yield running


@pytest.fixture
def processes():
    with LocalCluster(processes=True) as running:
        yield running


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """Each test keeps to paths of its own. One that stops the server starts it again."""
    server = Hdfs(tmp_path_factory.mktemp("hdfs"))
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture(scope="session")
def security(tmp_path_factory):
    """A user, and one self-signed certificate that serves the broker and the client alike."""
    folder = tmp_path_factory.mktemp("tls")
    for command in (
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout key -out certificate "
        "-addext subjectAltName=IP:127.0.0.1",
        "pkcs8 -topk8 -in key -out locked -passout pass:key-phrase",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    certificate = folder / "certificate"
    (folder / "store").write_text((folder / "key").read_text() + certificate.read_text())
    return SimpleNamespace(folder=folder, certificate=certificate, user="ann", password="s3same-0")


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory, security):
    login = "org.apache.kafka.common.security"
    user, password = security.user, security.password
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": security.folder / "store",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": security.certificate,
        "listener.name.ssl.ssl.client.auth": "required",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": f"User:ANONYMOUS;User:CN=test;User:{user}",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{login}.plain.PlainLoginModule required user_{user}="{password}" '
            f'user_guest="{password}";'
        ),
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            f"{login}.scram.ScramLoginModule required;"
        ),
    }
    scram = ["--add-scram", f"SCRAM-SHA-512=[name={user},password={password}]"]
    broker = Broker(tmp_path_factory.mktemp("kafka"), settings, ["SSL", "SASL_SSL"], scram)
    yield broker
    broker.stop()


@pytest.fixture
def kafka(shared_broker):
    """Running, even if an earlier test has killed it."""
    if shared_broker.process is None or shared_broker.process.poll() is not None:
        shared_broker.start()
    return shared_broker
