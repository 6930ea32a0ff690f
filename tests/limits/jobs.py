"""What the jobs of these tests do. Every hog and loop is bounded, so that a broken limit harms nothing."""

import json
import mmap
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jobguard
from jobguard._process.watching import container

MIB = 1 << 20
LONGEST = max(150, 2 * int(float(os.environ.get("TEST_PATIENCE", 0))))
PAUSE = float(os.environ.get("TEST_PAUSE", 0.01))  # between two looks at a file, which can swamp an emulated CPU
HOG = f"{shlex.quote(sys.executable)} -S {shlex.quote(str(Path(__file__).with_name('hog.py')))}"

kept = []


def publish(name, value=None):
    Path(f"{name}.part").write_text(json.dumps(value, default=vars))
    os.rename(f"{name}.part", name)


def wait_for(name, or_until=lambda: False):
    deadline = time.monotonic() + LONGEST
    while not os.path.exists(name) and not or_until() and time.monotonic() < deadline:
        time.sleep(PAUSE)


def take(mebibytes):
    kept.extend(b"x" * MIB for _ in range(mebibytes))


def hold(mebibytes=0, name="held", until="go"):
    take(mebibytes)
    publish(name, {"pid": os.getpid(), "guardian": os.getppid()})
    wait_for(until)


def return_a_large_result(mebibytes):
    return _SlowToEncode(mebibytes)


class _SlowToEncode:
    def __init__(self, mebibytes):
        self.mebibytes = mebibytes

    def __reduce__(self):
        hold(self.mebibytes)
        return int, ()


def map_twice(mebibytes, access=mmap.ACCESS_WRITE, folder=None, name="held"):
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR) if folder else os.memfd_create("data set")
    os.ftruncate(file, mebibytes * MIB)
    for _ in range(2):
        kept.append(mapping := mmap.mmap(file, mebibytes * MIB, access=access))
        assert not any(mapping[:: mmap.PAGESIZE])
    hold(0, name)


def hold_a_segment_each(mebibytes, loaders, folder):
    for number in range(loaders):
        fork(map_twice, mebibytes, mmap.ACCESS_WRITE, folder, f"loader-{number}")
    wait_for("go")


def free_lazily(mebibytes, times, loaders=0, each=0):
    mappings = [mmap.mmap(-1, mebibytes * MIB, flags=mmap.MAP_PRIVATE) for _ in range(times)]
    for mapping in mappings:
        mapping[:: mmap.PAGESIZE] = bytes(len(mapping) // mmap.PAGESIZE)
        mapping.madvise(mmap.MADV_FREE)
    hold_with_loaders(mebibytes, loaders, each)


def grow(mebibytes):
    """It stops short of its container's limit, so that the kernel can't be quicker than a busy guardian."""
    top = container.ceiling(container.locate())
    for _ in range(mebibytes // 2):
        wait_for("never", lambda: not top or top.use() < top.limit - 15 * MIB)
        take(2)
        time.sleep(0.02)
    hold(0, "grown")


def fork(function, *args):
    if pid := os.fork():
        return pid
    try:
        function(*args)
    finally:
        os._exit(0)


def shell(command):
    return subprocess.run(command, shell=True).returncode


def hold_with_loaders(mebibytes, loaders, each=0):
    def load(number):
        assert all(block.count(b"y") == 0 for block in kept[::8])
        hold(each, f"loader-{number}")

    take(mebibytes)
    for number in range(loaders):
        fork(load, number)
        wait_for(f"loader-{number}")
    hold()


def hold_shared(mebibytes, readers):
    def touch(name):
        for offset in range(0, len(shared), mmap.PAGESIZE):
            shared[offset] = 1
        hold(0, name)

    shared = mmap.mmap(-1, mebibytes * MIB)
    for number in range(readers):
        fork(touch, f"reader-{number}")
        wait_for(f"reader-{number}")
    touch("held")


def share_with_jobs(mebibytes):
    kept.append(mmap.mmap(-1, mebibytes * MIB))
    kept[-1].write(b"x" * (mebibytes * MIB))


def hold_the_workers_shared(mebibytes):
    assert kept[-1].find(b"y", 0) < 0
    take(mebibytes)
    hold()


def hold_in_families(mebibytes, families):
    """Each family has memory of its own, which its two processes share."""

    def found(number):
        take(mebibytes)
        fork(hold, 0, f"family-{number}")
        wait_for("go")

    for number in range(families):
        fork(found, number)
        wait_for(f"family-{number}")
    hold()


def hold_mapped_file(mebibytes):
    with open("data", "w+b") as file:
        for _ in range(mebibytes):
            file.write(b"x" * MIB)
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            assert mapped.find(b"y") < 0
            hold(20)
    os.unlink("data")


def overwrite_inherited():
    for block in kept:
        block[:: mmap.PAGESIZE] = b"y" * (len(block) // mmap.PAGESIZE)
    hold()


def storm(mebibytes, how, seconds):
    """Start short-lived processes as fast as it can, while holding memory."""

    def repeat():
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if how == "vfork":
                subprocess.run(["true"], check=True)
            else:
                for pid in [fork(time.sleep, 0.01) for _ in range(3)]:
                    os.waitpid(pid, 0)

    take(mebibytes)
    threads = [threading.Thread(target=repeat) for _ in range(3 if how == "vfork" else 0)]
    for thread in threads:
        thread.start()
    repeat()
    for thread in threads:
        thread.join()


def checkpoint_when_told(mebibytes, then=0):
    jobguard.should_stop()
    take(mebibytes)
    wait_for("go", jobguard.should_stop)
    if then:
        hold(then, until="never")
    publish("checkpoint")


def lose_a_loader(mebibytes):
    """Raises when its loader dies, as PyTorch's DataLoader does."""
    take(60)
    loader = fork(take, mebibytes)
    if os.waitpid(loader, 0)[1]:
        raise RuntimeError(f"loader {loader} exited unexpectedly")


def fail_after_a_child():
    os.waitpid(fork(hold, 30), 0)
    raise ValueError("a bug of its own")


def allocate_too_much():
    resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
    bytearray(32 << 30)


def fill(path):
    with open(path, "wb") as file:
        file.write(b"x" * (32 * MIB))


def fill_mapped(path):
    with open(path, "w+b") as file:
        file.truncate(32 * MIB)
        mmap.mmap(file.fileno(), 0).write(b"x" * (32 * MIB))


def share_a_tensor():
    import torch

    torch.ones(32 * MIB, dtype=torch.uint8).share_memory_()


def fail_as_cuda_does():
    import torch

    raise torch.OutOfMemoryError("only the class tells")


def make_a_vast_tensor():
    import torch

    torch.empty(1 << 60, dtype=torch.uint8)


def keep_active(how, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if how == "progress":
            jobguard.progress(1)
        elif how == "output":
            print("working")
        else:
            shell("echo working >&2")
        time.sleep(0.05)


def deadlock():
    def stuck_in_a_thread():
        lock.acquire(timeout=LONGEST)

    lock = threading.Lock()
    lock.acquire()
    thread = threading.Thread(target=stuck_in_a_thread, daemon=True)
    thread.start()
    thread.join()


def stall_in_a_crowd(crowd):
    """One thread waits in a place of its own, amid a crowd at various depths. The main one stalls deep down."""

    def descend(depth, then):
        return descend(depth - 1, then) if depth else then()

    def idle():
        never.wait(LONGEST)

    def fetch_a_batch():
        time.sleep(LONGEST)

    def wait_for_the_batch():
        time.sleep(LONGEST)

    never = threading.Event()
    for number in range(crowd):
        if number == crowd // 2:
            threading.Thread(target=descend, args=(40, fetch_a_batch), daemon=True).start()
        threading.Thread(target=descend, args=(number % 30, idle), daemon=True).start()
        jobguard.progress(number)
    descend(60, wait_for_the_batch)


def take_and_free(mebibytes):
    return len(b"x" * (mebibytes * MIB))


def flood(mebibytes):
    block = b"a line of a chatty job's output\n" * (MIB // 32)
    for _ in range(mebibytes):
        sys.stdout.buffer.write(block)
    print("the last line")


def write_junk(unit_in_hex):
    junk = bytes.fromhex(unit_in_hex) * 100_000
    for stream in (sys.stdout, sys.stderr):
        stream.buffer.write(junk)
        stream.flush()
    raise ValueError(junk.decode(errors="replace"))


def draw_bars():
    print("before the bar", file=sys.stderr)
    for step in range(50_001):
        sys.stderr.write(f"\r\x1b[32m{step}/50000\x1b[0m")
    sys.stderr.write("\nafter the bar\r\n")


def take_when_told(mebibytes):
    wait_for("take")
    hold(mebibytes, "taken")


def take_while_printing(mebibytes):
    threading.Thread(target=flood, args=(64,), daemon=True).start()
    take_when_told(mebibytes)


def burn(seconds):
    while time.process_time() < seconds:
        pass


def burn_in_a_child(seconds):
    os.waitpid(fork(burn, seconds), 0)


def end_a_child_whose_handler_calls_the_one_before():
    before = signal.signal(signal.SIGTERM, lambda *arguments: before(*arguments))
    if (child := os.fork()) == 0:
        publish("forked")
        wait_for("never")
        os._exit(0)
    wait_for("forked")
    os.kill(child, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
