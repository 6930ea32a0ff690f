"""Dumping a whole Redis, loading it again, and comparing what this version reads there with what an earlier one read.

Bytes are kept as Latin-1 text, so that a fixture is JSON and most of it can be read.
"""

import functools
import json
from unittest import mock

import redis

import jobguard
from jobguard._store import listing
from jobguard._store.store import Store, store_for


def dump(url):
    """Every key. A `ttl` is in seconds, and -1 is for ever."""
    raw = redis.Redis.from_url(url, encoding="latin-1", decode_responses=True)
    readers = {
        "string": raw.get,
        "hash": raw.hgetall,
        "list": lambda key: raw.lrange(key, 0, -1),
        "set": lambda key: sorted(raw.smembers(key)),
        "zset": lambda key: dict(raw.zrange(key, 0, -1, withscores=True)),
        "stream": raw.xrange,
    }
    keys = {}
    for key in sorted(raw.keys()):
        if (kind := raw.type(key)) != "none" and (value := readers[kind](key)):  # or it has just expired
            keys[key] = {"type": kind, "ttl": raw.ttl(key), "value": value}
    return keys


def load(server, fixture, encoding="utf-8"):
    """No key expires."""
    raw = redis.Redis.from_url(server.url, encoding=encoding)
    writers = {
        "string": raw.set,
        "hash": lambda key, value: raw.hset(key, mapping=value),
        "list": lambda key, value: raw.rpush(key, *value),
        "set": lambda key, value: raw.sadd(key, *value),
        "zset": raw.zadd,
        "stream": lambda key, value: [raw.xadd(key, fields, id=entry) for entry, fields in value],
    }
    for key, stored in fixture["keys"].items():
        writers[stored["type"]](key, stored["value"])
    for key in raw.scan_iter("jobguard:v1:run:*"):  # or the dead would be given time, as after a restart
        if raw.hexists(key, "server"):
            raw.hset(key, "server", "")


def readings(url, moment):
    """All that a reader is shown at that moment, as JSON. It finds no worker lost, and so changes nothing."""
    with (
        mock.patch.object(listing, "clock", return_value=moment),
        mock.patch.object(Store, "find_lost"),
        mock.patch.object(Store, "read", functools.partialmethod(Store.read, review=False)),
    ):
        client = jobguard.Client(url)
        # These leave out a record's `waiting` and a worker's `state`, which go by how long a worker has been silent.
        records = {listed.id: store_for(url).read(listed.id).record for listed in client.list_jobs()}
        workers = [{k: v for k, v in one.to_dict().items() if k != "state"} for one in client.list_workers()]
        tags = sorted({tag for record in records.values() for tag in record.tags})
        hosts = sorted({worker["host"] for worker in workers})
        found = {
            "records": [record.to_dict() for record in records.values()],
            "logs": {
                job_id: [list(client.logs(job_id, attempt=attempt.number)) for attempt in record.attempts]
                for job_id, record in records.items()
            },
            "history": {job_id: sorted(client.history(job_id).items()) for job_id in records},
            "by_tag": {tag: [record.id for record in client.list_jobs(tag=tag)] for tag in tags},
            "by_host": {host: [record.id for record in client.list_jobs(host=host)] for host in hosts},
            "ranking": [record.id for record in client._reader.ranked(listing.Selection(), "loss", 100)],
            "usage": {by: client._reader.usage("1d", by).to_dict() for by in ("name", "tag", "host")},
            "workers": workers,
        }
    return json.loads(json.dumps(found))


def assert_holds(found, expected, path=()):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        for name in expected.keys() - {"unresponsive"}:
            assert_holds(found[name], expected[name], (*path, name))
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{path}: {found!r} is not {expected!r}"
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_holds(one, other, (*path, number))
    else:
        assert found == expected, f"{path}: {found!r} is not {expected!r}"
