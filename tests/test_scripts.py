"""Each transition's script is put together from the definitions that it uses."""

import multiprocessing
import re
import threading
from importlib import resources

from jobguard._model.caching import cached_property
from jobguard._store.scripts import script_for
from tests.support.waiting import PATIENCE

FILES = (resources.files("jobguard._store") / "lua").glob("*.lua")
SOURCE = "".join(file.read_text() for file in sorted(FILES))


def test_there_is_nothing_but_definitions_at_the_top_level():
    """Any other statement would go along with the definition before it, and so be missing from some scripts."""
    assert re.findall(r"^(?!local |function |end$|}$|--| |$).*", SOURCE, re.MULTILINE) == []


def test_redis_compiles_the_script_of_every_transition(server):
    scripts = [script_for(op) for op in re.findall(r"^function ops\.(\w+)", SOURCE, re.MULTILINE)]

    assert [server.client().script_load(script.source) for script in scripts] == [script.digest for script in scripts]
    assert script_for("beat") in scripts


def test_a_process_that_is_forked_while_another_thread_fills_a_cache_can_fill_it_too():
    is_computing, is_forked = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            is_computing.set()
            return threading.current_thread() is threading.main_thread() or is_forked.wait()

    threading.Thread(target=lambda: Slow().value).start()
    is_computing.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Slow().value, daemon=True)
    child.start()
    is_forked.set()
    child.join(PATIENCE)

    assert child.exitcode == 0


def test_a_script_has_what_its_transition_reaches_and_no_other_transition():
    source = script_for("finish").source

    assert re.findall(r"^function ops\.(\w+)", source, re.MULTILINE) == ["finish", "written"]
    assert "function hosts.unbook(" in source
