import signal
import subprocess

import pytest

from tests.support.processes import clean_environment, script
from tests.web.serving import Served


def refusal(server, *flags, **env):
    command = [script("jobguard"), "web", "-u", server.url, *flags]
    done = subprocess.run(command, env=clean_environment(**env), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


def test_it_listens_on_loopback_and_ends_cleanly_on_sigterm(server, tmp_path):
    with Served(server, tmp_path) as served:
        [process] = served.family()
        listening = [one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"]
        served.signal(signal.SIGTERM)

        assert (listening, served.wait()) == (["127.0.0.1"], 0)


def test_mistakes_get_one_line(server, tmp_path):
    pytest.importorskip("waitress")
    (tmp_path / "waitress.py").write_text("raise ImportError")

    # No interface has this address, so a broken check still exposes nothing.
    assert "Set JOBGUARD_WEB_TOKEN" in refusal(server, "--host", "192.0.2.1")
    assert "already in use" in refusal(server, "--port", str(server.port))
    assert "`web` extra" in refusal(server, "--port", "0", PYTHONPATH=tmp_path)
