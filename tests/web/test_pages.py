import html
import re

import pytest

import jobguard
from jobguard import JobRecord, State
from jobguard._model.records import Attempt, Progress
from jobguard._model.states import Ending
from jobguard._present.curve_chart import curve_chart
from tests.support.rigs import finish

GIB = 1 << 30


def test_a_long_job_stays_listed_above_any_number_of_newer_ones(visit, records):
    records.running("long")
    for number in range(35):
        records.ended(f"short-{number}")
    client = visit()

    page = client.get("/").text

    assert re.findall(r'<tr id="job-(.*?)"', page) == ["long", *(f"short-{number}" for number in range(34, 4, -1))]
    more = re.search(r'href="([^"#]*)#ended">Show more', page)[1]
    assert "job-short-0" in client.get(html.unescape(more)).text
    assert "job-short-0" in client.get("/?rows=120").text
    assert {client.get(f"/?{query}").status_code for query in ("after=x", "after=nan,a,1", "section=x")} == {400}


def test_a_long_job_that_has_just_ended_comes_first(visit, records):
    long = records.running("long")
    for number in range(35):
        records.ended(f"short-{number}")

    finish(long, Ending("oom", "limit", "Too much."))

    assert re.findall(r'<tr id="job-(.*?)"', visit().get("/").text)[:2] == ["long", "short-34"]


def test_a_cancel_s_reason_and_author_stay_text(visit, records, server):
    records.running("a")
    jobguard.Client(server.url).cancel("a", reason="<b>why</b>", by="<i>who</i>")

    for page in (visit().get(path).text for path in ("/", "/job?id=a")):
        assert "<b>why" not in page
        assert "<i>who" not in page
    assert "&lt;i&gt;who&lt;/i&gt;" in page
    assert "&lt;b&gt;why&lt;/b&gt;" in page


def test_the_list_is_filtered(visit, records):
    records.ended("a", "oom", name="fit")
    records.ended("b", "oom", queue="cpu")
    records.queued("c")
    client = visit()

    def listed(query):
        return re.findall(r'<tr id="job-(.*?)"', client.get(f"/?{query}").text)

    assert listed("state=oom&queue=&rows=x") == ["b", "a"]
    assert (listed("queue=cpu"), listed("name=fit")) == (["b"], ["a"])
    assert "No job matches" in client.get("/?name=nothing").text
    assert [client.get(path).status_code for path in ("/?state=bad", "/job", "/job?id=%00", "/x")] == [400] * 3 + [404]


def test_each_attempt_has_its_own_output_and_charts(visit, records):
    gpu = {"gpu_memory_curve": [[1, GIB], [2, 3 * GIB]], "gpu_memory_limit": 4 * GIB}
    records.ended("a", "oom", "gpu", retry_on={"oom": 1}, output="first words", **gpu)
    records.running("a", output="second words", memory_curve=[[0, 0]])
    client = visit()

    latest, first = client.get("/job?id=a").text, client.get("/job?id=a&attempt=1").text

    assert ("second words" in latest, "first words" in latest, "GPU memory over" in latest) == (True, False, False)
    assert ("first words" in first, "GPU memory over time: peak 3 GiB of 4 GiB" in first) == (True, True)
    assert [client.get(f"{page}?id=a&attempt=99").status_code for page in ("/job", "/log")] == [404, 404]


def test_a_listed_id_keeps_its_spaces(visit, records):
    records.ended("a  b")

    assert "<code>a  b</code>" in visit().get("/").text


def test_any_progress_that_a_job_reports_can_be_shown(visit, records):
    odd = [(1, 0), ("warm-up", 3), (float("nan"), 1), (10**400, 1), ([1], None), (-1, 2.5), (None, None), (7, 5)]
    for number, progress in enumerate(odd):
        records.running(str(number), progress=progress)
    client = visit()

    assert re.findall(r'<progress value="(.*?)"', client.get("/").text) == ["1", "0"]
    assert {client.get(f"/job?id={number}").status_code for number in range(len(odd))} == {200}


@pytest.mark.parametrize("seconds", [0.003, 4, 100, 5000, 86400 * 3, 86400 * 400])
def test_a_chart_of_any_length_has_a_few_ticks_and_meets_its_limit(seconds):
    pytest.importorskip("flask")
    from jobguard._model.records import Evidence
    from jobguard._present.svg_chart import charts_of

    [chart] = charts_of(Evidence(memory_curve=((0, GIB), (seconds, 8 * GIB)), memory_limit=8 * GIB))

    assert 0 < chart.limit.at == chart.last[1] < 50
    assert 1 <= len(chart.times) <= 6
    assert [tick.label for tick in chart.sizes] == ["0", "2 GiB", "4 GiB", "6 GiB", "8 GiB"]


@pytest.mark.parametrize("logarithmic", [False, True])
def test_any_curve_stays_within_its_chart(logarithmic):
    for values in ([5], [1, 1], [0, 2], [5e-324, 1e-323], [-1.7e308, 1, 1.7e308], [1, 1 + 1e-15], [1e-9, 1e9]):
        chart = curve_chart("loss", {"a": list(enumerate(values))}, logarithmic=logarithmic)

        spots = [float(part) for part in re.split("[ ,]", chart.lines[0].points)]
        assert all(0 <= at <= 100 for at in [*spots, *(tick.at for tick in chart.values + chart.steps)]), values
        assert 1 <= len(chart.values) <= 7, values


def test_a_reported_name_that_is_not_unicode_leaves_the_pages_working(visit, records):
    name = b"loss/caf\xe9".decode(errors="surrogateescape")  # as a file's name may be
    records.running("a", tags=["sweep"], progress=(1, 2), info={name: 1}, curves={name: [2, 1], "loss": [2, 1]})

    assert [visit().get(path).status_code for path in ("/job?id=a", "/tag?tag=sweep")] == [200, 200]


def test_show_more_goes_past_a_thousand_jobs(visit, records, server):
    server.client().config_set("appendfsync", "no")
    for number in range(1005):
        records.queued(str(number))
    site = visit()

    (address,) = re.findall(r'href="([^"]*after=[^"]*)"', site.get("/?rows=1000").text)

    assert re.findall(r'id="job-(\d+)"', site.get(html.unescape(address)).text) == ["4", "3", "2", "1", "0"]


def test_the_last_value_of_a_curve_is_the_one_that_was_reported_last():
    report = Progress(1, None, {"loss": 0.2})
    record = JobRecord("a", "train", "gpu", State.RUNNING, attempts=(Attempt(1, State.RUNNING, progress=report),))

    (line,) = curve_chart("loss", {"a": [(1, 0.2), (1, 2.3)]}, [record]).lines

    assert line.last == 0.2
