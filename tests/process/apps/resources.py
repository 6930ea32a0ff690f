"""Things that an application sets up once and uses in every task, and that a fork breaks.

Each function sets one up, and returns a function that uses it and answers True.
"""

import asyncio
import ctypes
import datetime
import fcntl
import logging.handlers
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import redis
from celery import current_app, signals

from tests.apps import jobs
from tests.process.apps import acts

_made = {}


def set_up(kind):
    _made[kind] = os.getpid(), globals()[kind]()
    assert use(kind)["works"] is not False


def use(kind):
    maker, function = _made[kind]
    return {"works": function(), "is_own": maker == os.getpid()}


def use_lazily(kind):
    if kind not in _made:
        set_up(kind)
    return use(kind)


def thread_pool():
    pool = ThreadPoolExecutor(1)
    return lambda: pool.submit(bool, 1).result(jobs.LONGEST)


def costly_thread_pool():
    acts.be_costly(150, 4.5)
    return thread_pool()


def event_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda: asyncio.run_coroutine_threadsafe(asyncio.sleep(0, True), loop).result(jobs.LONGEST)


def polars_pool():
    import polars

    def sort():
        return polars.int_range(300_000, eager=True).shuffle(1).to_frame("n").lazy().sort("n").collect()["n"][0] == 0

    return sort


def connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    return lambda: near.send(b"?") == 1 and far.recv(1) == b"?"


def raw_redis_client():
    broker = current_app.connection_for_write()
    sock = socket.create_connection((broker.hostname, broker.port))
    return lambda: sock.send(b"PING\r\n") == 6 and sock.recv(7) == b"+PONG\r\n"


def redis_py_client():
    return redis.Redis.from_url(current_app.conf.broker_url).ping


def gpus_at_start():
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    thread_pool_use = thread_pool()
    return lambda: thread_pool_use() and seen


def loop_on_demand():
    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(asyncio.sleep(0, True))


def http_session():
    import requests

    session = requests.Session()
    session.trust_env = False

    def fetch():
        path = f"/{acts.job_id}"
        return session.get(os.environ["TEST_SERVICE"] + path, timeout=jobs.LONGEST).text == path

    return fetch


def database():
    """Each use inserts a row, and leaves it to `task_postrun` to commit."""
    handle = sqlite3.connect("rows.db")
    handle.execute("CREATE TABLE IF NOT EXISTS rows (job TEXT)")
    signals.task_postrun.connect(lambda **_: handle.commit(), weak=False)
    return lambda: acts.job_id is None or handle.execute("INSERT INTO rows VALUES (?)", [acts.job_id]).rowcount == 1


def child_process():
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    return lambda: child.stdin.write(b"?") == 1 and child.stdout.read(1) == b"?" and child.poll() is None


def listening_helper():
    """At each use it asks whether to stop, and reports numbers faster than they are passed on."""
    code = """
import jobguard, sys
for name in sys.stdin:
    for step in range(2000):
        jobguard.progress(step, **{name.strip(): step})
    print(jobguard.should_stop(), flush=True)
"""
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    return lambda: bool(child.stdin.write(f"{acts.job_id}\n".encode()) and child.stdout.readline())


def use_and_hold(kind):
    use(kind)
    acts.hold()
    jobs.note(f"{acts.job_id}-saved", True)


def kill_helpers_and_fail():
    for child in psutil.Process().children():
        child.kill()
        child.wait()
    jobs.fail()


def scratch_folder():
    folder = tempfile.mkdtemp(dir=os.getcwd())
    signals.worker_process_shutdown.connect(lambda **_: shutil.rmtree(folder), weak=False)
    return lambda: os.path.isdir(folder)


def cuda():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    return lambda: driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def segment():
    shared = SharedMemory(create=True, size=4096)
    jobs.note("segment", shared.name)
    return lambda: shared.size == 4096


def ticking_thread():
    """It stands for one that renews a token. Its use gives the tokens that it has seen."""
    seen = set()

    def tick():
        while True:
            seen.update(name for name in os.listdir() if name.startswith("token-"))
            jobs.note("seen", sorted(seen))
            time.sleep(0.05)

    threading.Thread(target=tick, daemon=True).start()
    return lambda: sorted(seen)


def passing_thread():
    thread = threading.Thread(target=acts.wait_for, args=("downloaded",))
    thread.start()
    jobs.note("passing", thread.native_id)
    return lambda: True


def gpu_lock():
    file = open("gpu0.lock", "a+")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return lambda: not file.closed


def gpu_lock_and_thread():
    ticking_thread()
    return gpu_lock()


def only_once():
    """As when it takes the last free GPU from a list."""
    os.mkdir("taken")
    return thread_pool()


def own_folder():
    os.mkdir(folder := f"cache-{os.getpid()}")
    signals.worker_process_shutdown.connect(lambda **_: shutil.rmtree(folder), weak=False)
    return lambda: os.path.isdir(folder)


def data_file():
    """Its first line is read at once, so the buffer has more."""
    file = open(threading.__file__, "rb")  # noqa: SIM115
    header, whole = file.readline(), Path(file.name).read_bytes()

    def read_the_rest():
        if acts.job_id is None:
            return True
        file.seek(len(header))
        return header + file.read() == whole

    return read_the_rest


def reopened_data_file():
    """As an application does that knows of shared offsets."""
    files = [open(threading.__file__, "rb")]  # noqa: SIM115
    header = files[0].readline()

    def reopen():
        files.pop().close()
        files.append(open(threading.__file__, "rb"))  # noqa: SIM115

    os.register_at_fork(after_in_child=reopen)
    return lambda: acts.job_id is None or files[0].readline() == header


def rotating_logs():
    """The timed one is due."""
    logger = logging.getLogger("rotating")
    by_size = logging.handlers.RotatingFileHandler("size.log", maxBytes=100, backupCount=2)
    just_now = datetime.datetime.now().replace(microsecond=0) - datetime.timedelta(seconds=2)
    by_time = logging.handlers.TimedRotatingFileHandler("time.log", "midnight", atTime=just_now.time())
    by_time.rolloverAt = int(just_now.timestamp())
    logger.handlers, logger.propagate = [by_size, by_time], False
    return lambda: acts.job_id is None or logger.warning("%s", acts.job_id.ljust(39)) or True


def own_logging():
    """Its handler, like that of coloredlogs, looks its stream up each time."""

    class Handler(logging.StreamHandler):
        stream = property(lambda self: sys.stdout)
        __init__ = logging.Handler.__init__

    signals.setup_logging.connect(lambda **_: logging.getLogger().addHandler(Handler()), weak=False)
    return lambda: acts.job_id is None or type(sys.stdout).__name__


def progress_bar():
    from tqdm import tqdm

    return lambda: sum(tqdm(range(3))) == 3


def die_while_drawing():
    from tqdm import tqdm

    tqdm.get_lock().acquire()
    jobs.segfault()


def native_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    return lambda: True


def lock_in_prerun():
    """As when the first task to come loads a model. The one that is told to holds the lock until it is released."""
    lock = threading.Lock()

    def load(args, **_):
        with lock:
            if args[1:] == ["loads"]:
                jobs.note("loading", True)
                acts.wait_for("loaded")

    signals.task_prerun.connect(load, weak=False)
    return lambda: True


def start_of_worker():
    from billiard.process import current_process

    return {**acts.memory, "index": current_process().index}
