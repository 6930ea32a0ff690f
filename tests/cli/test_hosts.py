"""`workers`, `drain` and `undrain`, and what `ls` and `why` say of GPUs."""

import json
import signal

import pytest

from tests.cli.support import HOLD
from tests.placing.driving import booked, hold, holding, start_workers, submit, waiting
from tests.support.nvml import StandIn
from tests.support.waiting import is_alive, until


@pytest.fixture
def rig(make_rig):
    return make_rig("rq")


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_workers_shows_each_worker_and_each_gpu_once(cli, rig, tmp_path):
    gpus = StandIn(tmp_path, gpus=2)
    assert "No guarded worker" in cli("workers").stderr
    start_workers(rig, 2, **gpus.env, JOBGUARD_HOST="[bold]node", JOBGUARD_HOST_MEMORY="64GiB")
    gpus.use(holding(rig, "a", needs_gpus=0.25, needs_memory="1GiB")["pid"], 1 << 30)
    until(lambda: all(worker.gpus[0].used for worker in rig.client.list_workers()), "the use to be reported")
    rig.client.drain("[bold]node", reason="new \x1b[2Jdriver")
    rig.client.drain("typo")

    lines = words(cli("workers").stdout)

    assert lines[0] == "[bold]node draining RAM: 1 GiB of 64 GiB reserved"
    assert lines[1].endswith("(new driver).")
    assert sorted(line.partition(" ")[2] for line in lines[3:5]) == ["draining default -", "draining default a"]
    assert lines[6:10] == [
        "0 25% 1 GiB of 16 GiB a (25%)",
        "1 0% 0 B of 16 GiB -",
        "",
        "typo draining no listed worker",
    ]
    assert json.loads(cli("workers", "--json").stdout) == [worker.to_dict() for worker in rig.client.list_workers()]


def test_ls_and_why_say_what_a_job_waits_for_and_which_gpus_one_has(cli, rig):
    start_workers(rig, 2, JOBGUARD_HOST="node", JOBGUARD_GPUS="2,3")
    holding(rig, "big", needs_gpus=2)
    for name in ("next", "last"):
        hold(rig, name, needs_gpus=1)
        waiting(rig, name, "big has")
    text = "Waiting for 1 GPU. On node, big has GPUs 2,3."

    rows = {line.split()[0]: line for line in words(cli("ls").stdout)}

    assert rows.keys() == {"ID", "big", "next", "last"}
    assert rows["ID"].endswith("GPUS WAITING")
    assert rows["big"].endswith("2,3 -")
    assert text in rows["last"]
    with cli.on_terminal("ls", NO_COLOR="1") as screen:
        assert text in screen.finish()
    assert cli("why", "next").stdout.splitlines()[1].startswith(text)
    assert "jobguard workers" in json.loads(cli("why", "next", "--json").stdout)["next_step"]
    assert "Given GPUs 2,3" in words(cli("why", "big").stdout)


def test_a_wait_ends_once_the_jobs_and_the_kept_processes_have_gone(cli, rig):
    start_workers(rig, 2, JOBGUARD_HOST="node", JOBGUARD_GPUS="0")
    holding(rig, "long")
    kept = rig.result(submit(rig, "seen", needs_gpus=1, max_jobs_per_process=5))

    drain = cli.start("drain", "node", "--reason", "new driver", "--wait")

    drain.logged("Waiting for long.")
    rig.release("long")
    assert drain.wait() == 0
    assert drain.log.endswith("node is empty.\n")
    assert (is_alive(kept["pid"]), rig.client.get("long").state) == (False, "succeeded")
    assert "(new driver)" in rig.client.list_workers()[0].reason
    assert cli("undrain", "node").stdout == "node takes jobs again.\n"
    assert rig.client.list_workers()[0].state == "ready"


def test_a_wait_finds_a_lost_worker_and_passes_over_the_booking_that_it_left(cli, rig):
    workers = start_workers(rig, 2, JOBGUARD_HOST="node", JOBGUARD_GPUS="0")
    holding(rig, "long")
    rig.result(submit(rig, "seen", needs_gpus=1, max_jobs_per_process=5))
    until(lambda: [one.kept for one in rig.client.list_workers()[0].gpus[0].holders] == [True], "a kept process")
    for worker in workers:
        worker.kill_all()

    result = cli("drain", "node", "--wait")

    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "node is empty.")
    assert booked(rig) == 1


def test_now_stops_a_command_on_a_host_with_no_worker_and_the_known_hosts_are_named(cli, rig):
    start_workers(rig, 1, JOBGUARD_HOST="gpu-1")
    cli.start("run", "--id", "script", "--", "sh", "-c", HOLD, JOBGUARD_HOST="gpu1").logged("ready")
    assert "Jobs of no listed worker: script" in cli("workers").stdout

    result = cli("drain", "gpu1", "--now", "--wait")

    assert (result.returncode, rig.client.get("script").state) == (0, "aborted")
    assert "No worker is known on gpu1, so check the name. Known hosts: gpu-1." in result.stderr
    assert cli("undrain", "gpu-1").stdout == "gpu-1 was neither drained nor cordoned. Drained or cordoned: gpu1.\n"


def test_a_wait_survives_an_outage_and_ends_on_ctrl_c_or_an_undrain(cli, client, server):
    cli.start("run", "--id", "script", "--", "sh", "-c", HOLD, JOBGUARD_HOST="node").logged("ready")
    interrupted, patient = (cli.start("drain", "node", "--wait") for _ in range(2))
    for drain in (interrupted, patient):
        drain.logged("Waiting for script.")

    interrupted.signal(signal.SIGINT)

    assert interrupted.wait() == 130
    assert interrupted.log.endswith("node stays drained until `jobguard undrain`.\n")
    server.stop()
    patient.logged("Trying again.")
    server.start()
    client.undrain("node")
    assert patient.wait() == 1
    assert "no longer drained" in patient.log
