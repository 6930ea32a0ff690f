import json
import os
import shlex
import shutil
import subprocess

import pytest
import redis
import rq

from jobguard._cli.doctor import host
from jobguard._process.watching import cgroup, container, gpu
from tests.apps import jobs
from tests.cli.support import unshared
from tests.support.cgroups import Container
from tests.support.nvml import UNKNOWN, StandIn

APP = """
from celery import Celery
from jobguard.celery import GuardedTask

print("an import that prints")
{prelude}
app = Celery("app", broker="memory://")
app.conf.update({settings})

@app.task(base=GuardedTask, name="train", **{options})
def train(): ...
"""


class Examination:
    def __init__(self, result):
        assert result.stdout, result.stderr
        self.code, self.findings = result.returncode, json.loads(result.stdout)["findings"]

    def said(self, check, level):
        """The text and the fix of the check's findings at this level."""
        found = [
            f"{one['text']} {one['fix']}" for one in self.findings if (one["check"], one["level"]) == (check, level)
        ]
        assert found, self.findings
        return "\n".join(found)


@pytest.fixture
def examine(cli):
    return lambda *flags, **keywords: Examination(cli("doctor", "--json", *flags, **keywords))


@pytest.fixture
def write_app(tmp_path):
    def write(prelude="", settings=None, **options):
        (tmp_path / "proj.py").write_text(APP.format(prelude=prelude, settings=settings or {}, options=options))
        return "-A", "proj"

    return write


def build_library(folder, name, source, *flags):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", folder / name, *flags]
    if subprocess.run(command, input=source, text=True).returncode:
        pytest.skip(f"the C compiler can't build with {flags}")
    return f"import ctypes; library = ctypes.CDLL({str(folder / name)!r})"


def test_a_sound_deployment_has_no_problem(cli, write_app):
    result = cli("doctor", *write_app(max_memory="64MiB", max_runtime="1h"), "-c", "1")

    assert result.returncode == 0
    passed = {line.split()[1] for line in result.stdout.splitlines() if line.startswith("ok ")}
    assert passed >= {"redis", "server", "persistence", "eviction", "settling", "timeouts", "memory", "pool", "fork"}
    assert result.stdout.splitlines()[-1].startswith("0 problems")


def test_a_redis_that_forgets_or_evicts(examine, server):
    for name, value in {"appendonly": "no", "maxmemory": "100mb", "maxmemory-policy": "volatile-lru"}.items():
        server.client().config_set(name, value)

    found = examine()

    assert found.code == 1
    assert "CONFIG SET appendonly yes" in found.said("persistence", "problem")
    assert "CONFIG SET maxmemory-policy noeviction" in found.said("eviction", "problem")


def test_a_redis_that_hides_its_settings_is_not_called_sound(examine, server):
    server.client().execute_command("ACL", "SETUSER", "default", "-info", "-config")

    found = examine()

    assert "doesn't let this user ask" in found.said("persistence", "note")
    assert "doesn't let this user ask" in found.said("eviction", "note")
    assert "6.2 or later" in found.said("server", "note")


@pytest.mark.parametrize("rule", ["resetchannels", "resetchannels &jobguard:v1:owner:*", "-subscribe", "-pubsub"])
def test_a_user_without_the_right_to_channels_and_the_fix_works(examine, server, rule):
    server.client().execute_command("ACL", "SETUSER", "jobs", "on", ">pw", "~*", "&*", "+@all", *rule.split())
    url = server.url.replace("//", "//jobs:pw@")

    found = examine("-u", url)

    assert found.code == 1
    server.client().execute_command(*shlex.split(found.said("server", "problem").split("`")[1])[1:])
    assert "answers as Redis" in examine("-u", url).said("server", "ok")


def test_limits_of_two_places_that_contradict_each_other(examine, write_app):
    found = examine(*write_app(soft_max_memory="128MiB"), "-c", "1", JOBGUARD_MAX_MEMORY="64MiB")
    assert "For train, soft_max_memory=128 MiB is not below max_memory=64 MiB" in found.said("options", "warning")


def test_a_redis_that_is_full_or_down_and_the_host_is_still_checked(examine, server):
    server.client().config_set("maxmemory", "1")
    assert "raise maxmemory" in examine().said("redis", "problem")

    server.stop()
    found = examine()
    assert "JOBGUARD_REDIS_URL" in found.said("redis", "problem")
    assert "shm" in {finding["check"] for finding in found.findings}


def test_endings_that_nobody_settles(examine, celery_rig):
    celery_rig.client.cancel(celery_rig.submit(jobs.echo))

    assert "jobguard watch -A" in examine().said("settling", "problem")

    celery_rig.start_watcher()
    celery_rig.noted("on_end")
    assert examine().said("settling", "ok")


def test_a_container_too_small_for_its_jobs(examine, write_app):
    box = Container(limit=512 << 20)
    try:
        found = examine(*write_app(max_memory="200MiB", settings={"worker_concurrency": 4}), prefix=box.prefix)
        assert box.children() == []
    finally:
        box.remove()

    said = found.said("memory", "problem")
    assert "is 800 MiB, more than the container's limit of 512 MiB" in said
    assert "Lower max_memory to 115MiB, or run 2 at once" in said
    assert "The kernel holds max_memory" in found.said("enforcement", "ok")


def test_a_container_with_a_small_shm_and_no_cgroup(examine):
    mounts = 'mount -t tmpfs -o size=64m shm /dev/shm && mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"'

    found = examine("--strict", prefix=[*unshared("--mount"), "sh", "-c", mounts, "sh"])

    assert found.code == 1
    assert "only 64 MiB" in found.said("shm", "warning")
    assert "Delegate=yes" in found.said("enforcement", "note")


def test_nvml_that_gives_the_hosts_pids(examine, tmp_path):
    gpus = StandIn(tmp_path)
    gpus.use(54321, 1 << 30, lingers=True)

    found = examine(prefix=unshared("--pid", "--fork", "--mount-proc"), JOBGUARD_MAX_GPU_MEMORY="1GiB", **gpus.env)

    assert "--pid=host" in found.said("gpu", "problem")


@pytest.mark.parametrize(("fault", "text"), [("crash", "NVML crashes"), ("unloaded", "NVML is not usable")])
def test_a_driver_that_does_not_work(examine, tmp_path, fault, text):
    gpus = StandIn(tmp_path)
    gpus.fail(fault)

    assert text in examine(**gpus.env).said("gpu", "warning")


def test_a_green_pool_and_a_time_limit_that_comes_first(examine, write_app):
    found = examine(*write_app(max_runtime="6h", settings={"worker_pool": "gevent", "task_time_limit": 300}))

    assert "--pool prefork" in found.said("pool", "problem")
    assert "task_time_limit of 5 min stops train before its max_runtime of 6 h" in found.said("timeouts", "problem")


def test_a_pool_may_be_named_with_no_celery_app(examine):
    assert examine("--import", "json", "-P", "prefork").said("fork", "ok")


def test_cuda_started_at_import(examine, write_app, tmp_path):
    driver = (
        "static int up; int cuInit(int f) { up = 1; return 0; } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"
    )
    load = build_library(tmp_path, "libcuda.so.1", driver, "-Wl,-soname,libcuda.so.1")

    found = examine(*write_app(f"{load}; library.cuInit(0)", start_method="fork"), "--pool", "solo")

    assert "initialises CUDA" in found.said("fork", "problem")
    assert "answers no ping" in found.said("pool", "warning")


def test_openmp_started_at_import_and_not_just_loaded(examine, tmp_path):
    source = "int seen;\nvoid work(void) {\n#pragma omp parallel num_threads(2)\nseen = 1;\n}"
    load = build_library(tmp_path, "libwork.so", source, "-fopenmp")
    (tmp_path / "idle.py").write_text(load)
    (tmp_path / "warmed.py").write_text(f"{load}; library.work()")

    assert examine("--import", "idle").said("fork", "ok")
    assert "OpenMP" in examine("--import", "warmed").said("fork", "warning")


def test_rq_timeouts_that_come_first(examine, make_rig):
    rig = make_rig("rq")
    rig.submit(jobs.echo, enqueue={"job_timeout": None})
    guarded = "-w", "jobguard.rq.GuardedWorker"

    assert "job_timeout=-1" in examine().said("timeouts", "warning")
    assert examine(*guarded).said("timeouts", "ok")
    rig.submit(jobs.echo, enqueue={"job_timeout": 600})
    assert "(10 min, max_runtime 6 h)" in examine(*guarded, JOBGUARD_MAX_RUNTIME="6h").said("timeouts", "problem")


def test_an_rq_timeout_is_not_called_sound_if_its_job_is_not_known(examine, make_rig):
    make_rig("rq").submit(jobs.echo, enqueue={"job_timeout": 600, "description": "nightly"})

    assert "nightly (10 min)" in examine("--import", "tests.apps.rq_jobs").said("timeouts", "note")


def test_rq_on_a_redis_of_its_own(examine, make_rig, server):
    other = server.url.removesuffix("/0") + "/1"
    rq.Queue(connection=redis.Redis.from_url(other)).enqueue(jobs.echo)

    assert "--rq-url" in examine("--import", "tests.apps.rq_jobs").said("timeouts", "note")
    assert "default timeout" in examine("--rq-url", other).said("timeouts", "warning")


def test_a_notification_url_that_would_stop_the_worker(cli):
    result = cli("doctor", JOBGUARD_NOTIFY="nonsense://x")

    assert result.returncode == 2
    assert "JOBGUARD_NOTIFY" in result.stderr


def test_a_v2_cgroup_that_doctor_shares_with_the_worker_is_not_called_unusable(tmp_path, monkeypatch):
    files = {"cgroup.controllers": "memory", "cgroup.subtree_control": "", "cgroup.procs": str(os.getppid())}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "locate", lambda: container.Place(str(tmp_path), str(tmp_path), 2))
    monkeypatch.setattr(cgroup, "_delegated", lambda place: True)

    [finding] = host.enforcement(None)

    assert "If they are all one worker's, the kernel holds" in finding.text


def test_nvml_that_gives_no_figures(examine, tmp_path):
    if gpu.in_own_pid_namespace():
        pytest.skip("in a container the process ids are doubted first")
    gpus = StandIn(tmp_path)
    gpus.use(os.getpid(), 1 << 30)
    assert examine(**gpus.env).said("gpu", "ok")

    gpus.use(os.getpid(), UNKNOWN)
    assert "no memory figure" in examine(**gpus.env).said("gpu", "warning")


AT_INIT = """
import concurrent.futures, pathlib
from celery.signals import worker_process_init

@worker_process_init.connect
def set_up(**_):
    global held
    print("an init that prints")
    pathlib.Path("init-ran").touch()
    {}
"""
STARTS_A_POOL = "held = concurrent.futures.ThreadPoolExecutor(); held.submit(int)"


@pytest.mark.parametrize(
    ("code", "level", "said"),
    [
        ("held = 'a model'", "ok", "Jobs inherit what worker_process_init has set up"),
        (STARTS_A_POOL, "note", "runs worker_process_init itself, since it left a thread (ThreadPoolExecutor"),
        ("raise OSError('no such model')", "warning", "worker_process_init raised OSError: no such model"),
    ],
)
def test_it_says_whether_jobs_inherit_worker_process_init(examine, write_app, code, level, said):
    assert said in examine(*write_app(AT_INIT.format(code))).said("init", level)


def test_worker_process_init_can_be_left_unrun(examine, write_app, tmp_path):
    app = write_app(AT_INIT.format("pass"))

    assert "not run" in examine(*app, "--no-init").said("init", "note")
    assert not (tmp_path / "init-ran").exists()
    assert "never sends worker_process_init" in examine(*app, "-P", "threads").said("init", "note")


def test_a_thread_pool_that_is_started_at_import_is_found(examine, write_app):
    app = write_app(f"import concurrent.futures; {STARTS_A_POOL}")

    assert "leaves a thread (ThreadPoolExecutor" in examine(*app).said("fork", "warning")
