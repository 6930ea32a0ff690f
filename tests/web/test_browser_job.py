"""One job's pages in headless Chromium."""

from jobguard._model.states import Ending
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.support.rigs import finish
from tests.sweeps.driving import submit
from tests.web.serving import MARKUP

GIB = 1 << 30


def test_an_earlier_attempt_has_its_own_advice_process_and_gpu_chart(page, site, records):
    gpu = {"gpu_memory_curve": [[1, GIB], [2, 5 * GIB]], "gpu_memory_limit": 4 * GIB, "peak_gpu_memory": 5 * GIB}
    process = {"pid": 42, "name": "python train.py", "memory": GIB}
    records.ended("a", "oom", "gpu", retry_on={"oom": 1}, processes=[process], memory_curve=[[2, GIB]], **gpu)
    records.ended("a")
    page.goto(site)

    page.get_by_label("Go to a job id").fill("a ")
    page.keyboard.press("Enter")
    page.get_by_text("Fix the exception").wait_for()
    page.get_by_role("link", name="Attempt 1").click()

    page.locator("#advice").get_by_text("raise max_gpu_memory").wait_for()
    page.wait_for_load_state()  # the layout needs the style sheet
    assert page.get_by_text("Fix the exception").count() == 0
    assert "python train.py (pid 42)" in page.locator("#processes").text_content()
    chart = page.get_by_role("img", name="GPU memory over time: peak 5 GiB of 4 GiB")
    whole, line, limit = (one.bounding_box() for one in (chart, chart.locator("polyline"), chart.locator("line.limit")))
    assert line["y"] < limit["y"] < line["y"] + line["height"]
    assert line["width"] > whole["width"] / 3


def test_a_cancel_that_comes_too_late_says_so_and_offers_to_kill(page, site, records):
    lease = records.running("a")
    tabs = [page, page.context.new_page(), page.context.new_page()]
    for number, tab in enumerate(tabs):
        tab.goto(f"{site}/cancel?id=a")
        tab.get_by_label("Reason").fill(f"reason {number}")

    tabs[0].get_by_role("button", name="Cancel job").click()
    tabs[0].get_by_role("link", name="Kill now").wait_for()
    tabs[1].get_by_role("button", name="Cancel job").click()
    assert "“reason 1”, was not recorded" in tabs[1].get_by_role("alert").text_content()
    tabs[1].get_by_role("button", name="Kill now").click()
    tabs[1].locator("#verdict").wait_for()
    request = records.store.read("a").json("cancel")
    assert (request["reason"], request["grace"]) == ("reason 0", 0)

    finish(lease, Ending("killed-by-user", "cancel", "Cancelled."))
    tabs[2].get_by_role("button", name="Cancel job").click()
    assert "“reason 2”, was not recorded" in tabs[2].get_by_role("alert").text_content()
    assert tabs[2].get_by_role("button").count() == 0


def test_a_real_job_shows_its_time_its_present_memory_and_its_whole_log(page, site, make_rig):
    rig = make_rig("rq")
    printer = submit(rig, "print_lines", 550, 100)
    grower = rig.submit(jobs.call, "tests.web.acts:grow_when_told")
    rig.start_worker()
    page.goto(f"{site}/job?id={grower}")
    page.locator("#elapsed").wait_for()
    # From this age on, the figure is saved apart from the rest of the evidence.
    rig.reached(grower, lambda _: "memory" in rig.client._store.read(grower).fields)
    rig.release("grow")
    page.wait_for_function("() => /\\b2\\d\\d MiB/.test(document.getElementById('memory')?.innerText)")
    rig.release()

    page.goto(f"{site}/job?id={printer}")
    page.get_by_role("link", name="Whole log").click()
    expected = "".join(f"{number} {'x' * 100}\n" for number in range(550))
    assert page.locator("#log").text_content() == expected
    assert page.request.get(f"{site}/log.txt?id={printer}").text() == expected
    assert page.request.get(f"{site}/log.txt?id={printer}&attempt=2").status == 404


def test_the_present_memory_needs_no_new_evidence(visit, records):
    lease = records.running("a", memory=GIB, peak_memory=GIB, memory_limit=4 * GIB, retry_on={"oom": 1})
    lease.note(memory=str(3 * GIB))
    lease.beat()
    assert "3 GiB of 4 GiB" in visit().get("/").text

    finish(lease, Ending("oom", "limit", "Too much."))
    lease.written()
    records.running("a", memory=2 * GIB, memory_limit=4 * GIB)
    assert "2 GiB of 4 GiB" in visit().get("/").text


def test_a_long_report_its_curves_and_a_log_are_whole_and_stay_text(page, site, records):
    info = {**{f"value_{number}": number / 8 for number in range(80)}, MARKUP: MARKUP * 20}
    curves = {name: [1, 3, 2] for name in [MARKUP, *"abcdefg"]}
    records.ended("a", progress=(1, 2), info=info, curves=curves, output=MARKUP, tags=[MARKUP])
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{site}/job?id=a")

    assert page.locator("#report dt").all_text_contents() == list(info)
    assert page.locator("#report dd").all_text_contents()[-2:] == ["9.875", MARKUP * 20]
    page.get_by_role("link", name="Show 2 more").click()
    page.get_by_role("img", name="g by step", exact=True).wait_for()
    page.wait_for_load_state()  # the layout needs the style sheet
    assert page.locator("#curves figure h2").all_text_contents() == list(curves)
    assert (page.locator("main img, main b").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 320)
    page.get_by_role("link", name="Whole log").click()
    assert page.locator("#log").text_content() == f"{MARKUP}\n"


def test_a_full_redis_is_named_and_the_worker_is_not_blamed(page, site, records, server):
    lease = records.running("a", beating=False)
    server.client().hincrbyfloat(f"{PREFIX}run:{lease.run}", "beat", -6)
    server.client().config_set("maxmemory", 1)

    for path in ("/", "/job?id=a", "/workers"):
        page.goto(site + path)
        assert "is full" in page.get_by_role("alert").text_content()
        assert page.get_by_text("unresponsive").count() == page.get_by_text("can reach Redis").count() == 0
    server.client().config_set("maxmemory", 0)
    page.locator("#full").wait_for(state="detached")
