"""The private servers do what the other tests rely on."""

import socket
import subprocess
import sys
from pathlib import Path

import amqp
import psutil
import pytest
import redis

from devtools.servers import (
    PostgresServer,
    Proxy,
    RabbitServer,
    RedisServer,
    SentinelGroup,
    Unavailable,
    skip_if_unavailable,
)
from tests.support.waiting import is_readable


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.core),
        {"password": "p@ss/ word"},
        {"tls": True},
        {"unix": True},
        {"flavour": "valkey"},
    ],
    ids=str,
)
def test_redis_answers_and_leaves_nothing_behind(tmp_path, options):
    with skip_if_unavailable(), RedisServer(tmp_path, **options) as server:
        assert server.client().info()["process_id"] == server.pid
        process = psutil.Process(server.pid)
    assert not process.is_running()
    assert not list(tmp_path.iterdir())


def test_persistent_redis_keeps_its_data_until_wiped(tmp_path):
    with skip_if_unavailable(), RedisServer(tmp_path, persistent=True) as server:
        for end in (server.stop, server.kill):
            server.client().incr("ends")
            end()
            server.start()
        assert server.client().get("ends") == b"2"
        server.stop()
        server.wipe()
        server.start()
        assert server.client().get("ends") is None


def test_a_server_dies_with_its_owner(tmp_path):
    with skip_if_unavailable():
        RedisServer(tmp_path).close()
    program = (
        "import sys; from devtools.servers import RedisServer\n"
        "with RedisServer(sys.argv[1]) as server: print(server.pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    server.wait(timeout=10)


def test_sentinel_promotes_the_replica(tmp_path):
    with skip_if_unavailable(), SentinelGroup(tmp_path) as group:
        sentinel = redis.Sentinel([("127.0.0.1", group.sentinel_port)])
        replica_port = group.replica.port
        group.failover()
        assert sentinel.discover_master(group.master_name) == ("127.0.0.1", replica_port)
        assert group.master.client().set("writable", 1)


@pytest.mark.parametrize("version", ["3.10", "4"])
def test_rabbit_closes_the_channel_of_a_consumer_that_holds_a_message(tmp_path, version):
    with skip_if_unavailable(), RabbitServer(tmp_path, consumer_timeout=1, version=version) as server:
        assert server.version.startswith(f"{version}.")
        with amqp.Connection(f"127.0.0.1:{server.port}") as connection:
            channel = connection.channel()
            channel.queue_declare("held", durable=True, auto_delete=False)
            channel.basic_publish(amqp.Message("body"), routing_key="held")
            channel.basic_consume("held", callback=lambda message: None)
            connection.drain_events(timeout=20)
            with pytest.raises(amqp.PreconditionFailed, match=r"\(406\).*acknowledgement.*timed out"):
                connection.drain_events(timeout=20)


def test_postgres_takes_queries(tmp_path):
    psycopg = pytest.importorskip("psycopg")
    with skip_if_unavailable(), PostgresServer(tmp_path) as server, psycopg.connect(server.url) as connection:
        assert connection.execute("select current_user").fetchone() == (server.user,)


@pytest.fixture
def proxied():
    """A proxy, and the two ends of one connection through it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Proxy(listener.getsockname()[1]) as proxy,
        socket.create_connection(("127.0.0.1", proxy.port), timeout=10) as near,
        listener.accept()[0] as far,
    ):
        far.settimeout(10)
        yield proxy, near, far


def test_a_frozen_proxy_holds_back_bytes_and_the_close(proxied):
    proxy, near, far = proxied
    proxy.freeze()
    near.sendall(b"late")
    near.close()
    assert not is_readable(far, within=0.3)
    proxy.thaw()
    assert (far.recv(10), far.recv(10)) == (b"late", b"")


def test_a_dropped_proxy_closes_both_sides_and_refuses_until_resumed(proxied):
    proxy, near, far = proxied
    near.sendall(b"up")
    assert far.recv(10) == b"up"
    proxy.drop()
    assert (near.recv(10), far.recv(10)) == (b"", b"")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", proxy.port))
    proxy.resume()
    socket.create_connection(("127.0.0.1", proxy.port)).close()


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", Unavailable)])
def test_a_missing_server_skips_locally_and_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, Unavailable)) as raised, skip_if_unavailable():
        raise Unavailable("no such server")
    assert raised.type is outcome
