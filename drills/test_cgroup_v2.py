"""The cgroup tests of tests/limits on a real cgroup v2, in one boot of a VM: as root, and as a delegated user."""

import compileall
import re
import shlex
import sys

import pytest

from devtools.cgroup2_vm import run_in_vm
from devtools.servers import skip_if_unavailable
from tests.support.processes import ROOT

# The guest has no disk to cache, and is too slow for the tests that need a very large worker.
SELECTION = "(in_cgroup or test_cgroup_v2) and not page_cache and not large_worker"
FILES = [f"tests/limits/test_{name}.py" for name in ("cgroup_v2", "ram", "kernel_oom")]
# No plugins and no outer conftest.py, whose imports take minutes under emulation.
OPTIONS = shlex.split("-v --tb=short --color=no --confcutdir=tests/limits -o addopts=-ra -p no:cacheprovider -W ignore")
PYTEST = shlex.join([sys.executable, "-m", "pytest", *OPTIONS, "-k", SELECTION, *FILES])

# The user's one capability is to read, since the interpreter may live in a private home folder. Its tests
# run in a leaf with the name that jobguard itself gives one, so that they take its parent for their own cgroup.
SCRIPT = f"""
cd {shlex.quote(str(ROOT))}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 TEST_PATIENCE=300 TEST_PAUSE=0.5
top=/sys/fs/cgroup
echo +memory > $top/cgroup.subtree_control
{PYTEST} 2>&1 | sed -u 's/^/root: /' &

mkdir -p $top/user/jobguard-worker /run/user
echo +memory > $top/user/cgroup.subtree_control
chown -R 65534 /run/user $top/user/jobguard-worker
chown 65534 $top/user $top/user/cgroup.procs $top/user/cgroup.subtree_control
HOME=/run/user TMPDIR=/run/user sh -c 'echo $$ > "$0" && exec "$@"' $top/user/jobguard-worker/cgroup.procs \\
    setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search \\
    {PYTEST} 2>&1 | sed -u 's/^/delegated: /'
wait
"""


@pytest.fixture(scope="module")
def output():
    for folder in ("jobguard", "tests/limits", "tests/support"):
        compileall.compile_dir(ROOT / folder, quiet=1)  # the guest can't save what it compiles
    with skip_if_unavailable():
        return run_in_vm(SCRIPT, timeout=1700, memory_mib=2560)[1]


@pytest.mark.parametrize("user", ["root", "delegated"])
def test_every_cgroup_test_passes_on_v2(output, user):
    log = "\n".join(re.findall(f"^{user}: (.*)", output, flags=re.MULTILINE))
    print(log or output)

    # A skip would mean that the guest gave the tests no cgroup.
    assert re.search(r"^=+ \d+ passed, \d+ deselected in ", log, flags=re.MULTILINE)
