"""Notifications, sent to a real SMTP server and a real HTTP server on loopback."""

import email
import email.policy
import json
import logging
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import psutil
import pytest

from devtools.servers._ports import HOST, ReservedPort
from jobguard import ConfigError
from jobguard._notify.notifier import Notifier, Pace
from jobguard._present import advice, explain
from jobguard._store.endings import Schedule
from jobguard._store.store import PREFIX, Store
from tests.apps import jobs
from tests.placing.test_hosts import Hosts, blame_a
from tests.support.waiting import PATIENCE, until
from tests.web.records import Records

pytestmark = pytest.mark.skipif(not find_spec("apprise"), reason="apprise is not installed")

QUICK = Pace(look=0.02, gather=0, quiet=0, retry=0.05, longest_retry=0.05)
SECRET = "s3cret-t0ken"


class MailServer:
    def __init__(self):
        self.mails = []
        self.port = ReservedPort()
        self.url = f"mailto://{HOST}:{self.port.number}?from=jobs@example.com&to=team@example.com&mode=insecure"

    def start(self):
        controller = pytest.importorskip("aiosmtpd.controller").Controller
        self.running = controller(self, HOST, self.port.number, server_hostname="test", ready_timeout=PATIENCE)
        self.running.start()

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        mail.recipients = envelope.rcpt_tos
        self.mails.append(mail)
        return "250 OK"

    def mail(self, number=1):
        until(lambda: len(self.mails) >= number, f"mail {number}")
        return self.mails[number - 1]


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Post)
        self.posts, self.status, self.answering = [], 200, threading.Event()
        self.answering.set()
        self.url = f"json://user:{SECRET}@{HOST}:{self.server_port}/hook/{SECRET}?rto={PATIENCE}"

    def post(self, number=1):
        until(lambda: len(self.posts) >= number, f"post {number}")
        return self.posts[number - 1]

    @property
    def titles(self):
        return [post["title"].removeprefix("[jobguard] ") for post in self.posts]


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        post, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        if status == 200:
            self.server.posts.append(post)
        self.server.answering.wait(PATIENCE)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(self.path.encode())  # as error pages do


@pytest.fixture
def smtp():
    made = MailServer()
    made.start()
    yield made
    made.running.stop()
    made.port.release()


@pytest.fixture
def webhook():
    with Webhook() as made:
        threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
        yield made
        made.answering.set()
        made.shutdown()


@pytest.fixture
def records(server):
    return Records(server.url)


@pytest.fixture
def notify(server, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    started = []

    def start(urls, on="", **pace):
        monkeypatch.setenv("JOBGUARD_NOTIFY", urls)
        monkeypatch.setenv("JOBGUARD_NOTIFY_ON", on)
        started.append(Notifier(Store(server.url), replace(QUICK, **pace)))
        started[-1].start()
        return started[-1]

    yield start
    for notifier in started:
        notifier.stop(PATIENCE)


def test_a_killed_container_ends_in_a_mail(celery_rig, smtp):
    rig = celery_rig
    worker = rig.start_worker(JOBGUARD_NOTIFY=smtp.url)
    job_id = rig.submit(jobs.hold)
    rig.reached(job_id, lambda record: record.output)

    worker.kill_all()
    assert rig.wait(job_id).state == "aborted"  # recorded by this reader, with no notifier alive
    rig.start_watcher(JOBGUARD_NOTIFY=smtp.url)

    assert smtp.mail()["Subject"] == f"[jobguard] Job guarded[{job_id}] ended as aborted"
    body = smtp.mail().get_body(["plain"]).get_content()
    assert all(text in body for text in ("worker-lost", rig.client.get(job_id).message, "holding"))
    assert body.splitlines()[-1] == f"jobguard resume {job_id} --retry-on aborted=3"


def test_a_server_that_hangs_holds_up_no_job_and_no_other_url(make_rig, smtp, webhook):
    rig = make_rig("rq")
    webhook.answering.clear()
    worker = rig.start_worker(JOBGUARD_NOTIFY=f"{webhook.url}, {smtp.url}")

    rig.submit(jobs.fail)
    webhook.post()

    assert rig.result(rig.submit(jobs.echo, 1)) == 1
    assert "ended as failed" in smtp.mail()["Subject"]
    assert "Notified URL 1" not in worker.log
    family = {process.pid for process in worker.family()}
    lines = [str(process.info) for process in psutil.process_iter(["cmdline"]) if process.pid in family]
    senders = [line for line in lines if "apprise_process" in line]
    assert senders
    assert SECRET not in worker.log + str(senders)


def test_several_notifiers_send_each_bad_ending_once_and_no_history(notify, records, webhook):
    records.ended("old")
    notifiers = [notify(webhook.url) for _ in range(2)]

    records.ended("fine", "succeeded")
    records.ended("cancelled", "killed-by-user")
    records.ended("big", "oom", "limit")
    webhook.post()
    for notifier in notifiers:
        notifier.stop(PATIENCE)

    assert webhook.titles == ["Job train[big] ended as oom"]
    assert "apprise" not in sys.modules


def test_a_job_that_cannot_be_explained_is_still_notified_of(notify, records, webhook, monkeypatch):
    monkeypatch.setattr(explain, "as_text", lambda *args: 1 / 0)
    notify(webhook.url)

    records.ended("big", "oom", "limit")

    webhook.post()
    assert webhook.titles == ["Job train[big] ended as oom"]


def test_notifiers_with_different_recipients_each_send(notify, records, smtp):
    for name in ("first", "second"):
        notify(smtp.url.replace("to=team@", f"to={name}@"))

    records.ended("a")

    assert {smtp.mail(number).recipients[0] for number in (1, 2)} == {"first@example.com", "second@example.com"}


def test_slack_gets_the_explanation_with_no_mention(notify, records, webhook, tmp_path, monkeypatch):
    address = f"http://{HOST}:{webhook.server_port}"
    redirect = f"from apprise.plugins.slack import NotifySlack; NotifySlack.webhook_url = {address!r}"
    (tmp_path / "sitecustomize.py").write_text(redirect)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("https_proxy", address)  # so that nothing leaves this machine if the above stops working
    notify("slack://T0000000/B0000000/abcdefghijklmnopqrstuvwx")

    records.ended("a", "oom", "limit", "Used 9 GiB. <!channel>")

    [attachment] = webhook.post()["attachments"]
    assert attachment["title"] == "[jobguard] Job train[a] ended as oom"
    assert "Used 9 GiB." in attachment["text"]
    assert "<" not in attachment["text"]


def test_a_quoted_empty_variable_counts_as_unset(make_rig):
    rig = make_rig("rq")
    rig.start_worker(JOBGUARD_NOTIFY='""')

    assert rig.result(rig.submit(jobs.echo, 1)) == 1


def test_the_states_can_be_chosen_and_stopping_sends_what_is_pending(notify, records, webhook):
    notifier = notify(webhook.url, on="succeeded, oom", gather=3600)
    records.ended("bad")
    records.ended("fine", "succeeded")

    notifier.stop(PATIENCE)

    assert (webhook.titles, webhook.post()["type"]) == (["Job train[fine] ended as succeeded"], "success")


def test_a_url_that_is_down_is_retried_alone_and_never_named(notify, records, server, smtp, webhook, caplog):
    smtp.running.stop()
    webhook.status = 503
    notifier = notify(f"{smtp.url} {webhook.url}")
    records.ended("a")
    until(lambda: "URL 1 of JOBGUARD_NOTIFY (mailto) of 1 ending: the connection was refused" in caplog.text)
    until(lambda: "URL 2 of JOBGUARD_NOTIFY (json) of 1 ending: it answered with HTTP status 503" in caplog.text)

    webhook.status = 200
    webhook.post()
    smtp.start()
    smtp.mail()
    notifier.stop(PATIENCE)

    assert (len(smtp.mails), len(webhook.posts)) == (1, 1)
    client = server.client(decode_responses=True)
    stored = [(key, client.type(key) == "hash" and client.hgetall(key)) for key in client.scan_iter()]
    assert SECRET not in caplog.text + str(stored)


def test_a_url_that_stays_down_is_given_up_on_and_later_endings_still_go(notify, records, webhook, caplog):
    webhook.status = 400
    notify(webhook.url, patience=0)
    records.ended("a")
    until(lambda: "Gave up notifying URL 1" in caplog.text)

    webhook.status = 200
    records.ended("b")

    assert "train[b]" in webhook.post()["title"]


def test_a_burst_is_folded_into_a_digest(notify, records, webhook):
    notifier = notify(webhook.url, quiet=3600)
    records.ended("first")
    webhook.post()

    records.ended("again", "crashed")
    records.queued("again")
    for number in range(30):
        records.ended(f"job-{number}", "oom", "limit", f"Used {number} GiB.")
    notifier.stop(PATIENCE)

    assert webhook.titles[1:] == ["31 jobs ended: 30 oom, 1 crashed"]
    expected = ("train[again]: crashed", "train[job-18]: oom (limit). Used 18 GiB.", "And 11 more", "Started: ")
    assert all(text in webhook.post(2)["message"] for text in expected)


def test_pauses_grow_through_a_burst_and_reset_after_calm():
    pace, schedule, pauses = Pace(), Schedule(not_before=1e9), []
    for wait in (100, 0, 10, 0, 0, 0, 0, 0, 100):
        schedule = pace.after_sending(schedule, schedule.not_before + wait)
        pauses.append(schedule.quiet)

    assert pauses == [5, 10, 20, 40, 80, 160, 300, 300, 5]


def test_a_job_s_text_adds_no_header_markup_or_mention(notify, records, smtp, webhook):
    text = "x\r\nBcc: other@example.com\r\n\r\n<b>bold</b> <!channel> @here *a* _b_ `c` [d](e) max_memory"
    notify(f"{smtp.url} {webhook.url}")
    records.ended("a", message=text, name=text, stdout=text)

    mail, post = smtp.mail(), webhook.post()

    assert (mail.recipients, mail["Bcc"], mail.get_content_type()) == (["team@example.com"], None, "text/plain")
    record = records.store.read("a").record
    whole = f"{explain.as_text(record)}\n\nNext step: {advice.for_job(record)}"
    assert mail.get_content().splitlines() == whole.splitlines()
    assert not any(mark in post["title"] + post["message"] for mark in ("<", ">", "@", "*", " _b", "`", "]("))
    assert "max_memory" in post["message"]


def notify_of_a_resumable_job(notifier, records, job_id, **details):
    records.ended(job_id, **details)
    records.store.redis.set(f"{PREFIX}resumable:{records.store.read(job_id).run}", "the job's message")
    notifier.stop(PATIENCE)


@pytest.mark.parametrize(
    ("length", "start", "end"),
    [
        (400, "Job train[a]: failed", 'set retry_on={"failed": 2}.\njobguard resume a'),
        (100, "Next step: Fix", "...\njobguard resume a"),
    ],
)
def test_a_message_that_is_cut_keeps_its_next_step(notify, records, webhook, tmp_path, monkeypatch, length, start, end):
    shorten = f"from apprise.plugins.custom_json import NotifyJSON; NotifyJSON.body_maxlen = {length}"
    (tmp_path / "sitecustomize.py").write_text(shorten)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    notify_of_a_resumable_job(notify(webhook.url, look=3600), records, "a", stdout="chatter\n" * 100, message="x" * 500)

    text = webhook.post()["message"]
    assert (text[: len(start)], text[-len(end) :]) == (start, end)
    assert len(webhook.post()["title"] + text) <= length


def test_a_command_that_look_alikes_would_change_is_only_in_the_mail(notify, records, smtp, webhook):
    notify_of_a_resumable_job(notify(f"{smtp.url} {webhook.url}", look=3600), records, "_a@b#1")

    assert smtp.mail().get_content().splitlines()[-1] == "jobguard resume '_a@b#1'"
    assert "Next step: " in webhook.post()["message"]
    assert "jobguard resume" not in webhook.post()["message"]


def test_a_redis_that_comes_back_empty_loses_no_later_ending(notify, records, server, webhook):
    notifier = notify(webhook.url, look=3600)
    server.client().flushall()
    records.ended("a")

    notifier.stop(PATIENCE)

    assert webhook.titles == ["Job train[a] ended as failed"]


def test_a_message_admits_endings_that_the_stream_has_dropped(notify, records, server, webhook):
    notifier = notify(webhook.url, look=3600)
    fill = "for i = 1, 10500 do redis.call('XADD', KEYS[1], '*', 'run', i, 'state', 'succeeded') end"
    server.client().eval(fill, 1, "jobguard:v1:endings")
    records.ended("a")

    notifier.stop(PATIENCE)

    assert webhook.post()["message"].startswith("More jobs may have ended")


@pytest.mark.parametrize(
    ("urls", "on", "expected"),
    [
        (f"json://{HOST}:1 nonsense://user:{SECRET}@{HOST}", "", "URL 2 of JOBGUARD_NOTIFY is not"),
        (SECRET, "", "URL 1 of JOBGUARD_NOTIFY is not"),
        (f"json://{HOST}:1/{SECRET}", "oom,running", "JOBGUARD_NOTIFY_ON='oom,running' is not valid"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line_without_the_url(notify, urls, on, expected):
    with pytest.raises(ConfigError, match=expected) as caught:
        notify(urls, on)

    assert not any(text in str(caught.value) for text in (SECRET, "\n"))


def test_a_missing_extra_is_named(notify, webhook, tmp_path, monkeypatch):
    (tmp_path / "apprise.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(ConfigError, match="`notify` extra"):
        notify(webhook.url)


@pytest.fixture
def hosts(server, monkeypatch):
    hosts = Hosts(server.url, monkeypatch)
    hosts.report("a", "q")
    hosts.report("b", "q")
    return hosts


def test_a_cordon_is_sent_by_default_with_its_evidence(hosts, notify, webhook):
    notify(webhook.url)

    blame_a(hosts, ["1", "2", "@channel"], "crashed")

    assert webhook.post()["title"] == "[jobguard] Host a was cordoned"
    body = webhook.post()["message"]
    assert "train[2] ended as crashed, and then succeeded on b." in body
    assert ("jobguard undrain" in body, "@" in body) == (True, False)


def test_a_cordon_shares_a_message_with_the_endings_around_it_and_can_be_left_out(hosts, notify, webhook, smtp):
    notifiers = [notify(webhook.url, "succeeded,cordoned", look=3600), notify(smtp.url, "succeeded", look=3600)]
    blame_a(hosts, "123")

    for notifier in notifiers:
        notifier.stop(PATIENCE)

    assert webhook.titles == ["Host a was cordoned. 3 jobs ended: 3 succeeded"]
    assert smtp.mail()["Subject"] == "[jobguard] 3 jobs ended: 3 succeeded"
