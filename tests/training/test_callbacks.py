"""The callbacks for Lightning and the Hugging Face Trainer, in real jobs.

Each training has 3 epochs of 8 batches, 2 batches to a step, and 4 batches of validation after an epoch.
"""

import functools
from pathlib import Path

import pytest

from tests.support.manual import blocks
from tests.support.processes import ROOT
from tests.training.driving import needs, start_preloaded, submit

pytestmark = needs("torch", "lightning", "pytorch_lightning", "transformers", "accelerate")
BOTH = pytest.mark.parametrize("framework", ["lightning", "transformers"])
ON_EACH_QUEUE = pytest.mark.parametrize("shared_rig", ["celery", "rq"], indirect=True)
ON_ONE_QUEUE = pytest.mark.parametrize("shared_rig", ["celery"], indirect=True)


@pytest.fixture(scope="module")
def rig(shared_rig):
    start_preloaded(shared_rig, "tests.apps.training_frameworks", HF_HUB_OFFLINE=1)
    return shared_rig


def train(rig, framework, fault=None, ranks=1, **settings):
    """The job's record, and what rank 0 noted as each attempt's training returned."""
    arguments = ("training_frameworks:train", framework, fault, settings, ranks)
    record = rig.wait(submit(rig, *arguments, retry_on={"aborted": 1, "crashed": 1}))
    assert record.state == "succeeded", f"{record.message}\n{record.stack}\n{record.output}"
    first = record.attempts[0]
    if first.state == "aborted" and "sigterm" not in fault:
        assert "stopped by itself" in first.message, first.evidence.stack
    return record, rig.lines(f"{record.id}-0")


@functools.cache
def uninterrupted(rig, framework, ranks=1):
    return train(rig, framework, ranks=ranks)[1][0]["weights"]


@ON_EACH_QUEUE
@BOTH
def test_a_stop_is_saved_at_the_next_step_and_resumes_to_the_same_weights(rig, framework):
    record, (stopped, resumed) = train(rig, framework, ["train", 3])

    assert (stopped["step"], stopped["train"], stopped["validate"]) == (2, 4, 0)
    report = record.attempts[0].progress
    assert (report.step, report.total) == (2, 12)
    assert report.info["loss"] > 0
    assert Path(report.info["checkpoint"]).is_absolute()
    assert (resumed["step"], resumed["train"]) == (12, 20)
    assert (record.progress.step, record.progress.total) == (12, 12)
    assert resumed["weights"] == uninterrupted(rig, framework)


@ON_EACH_QUEUE
@BOTH
def test_two_ranks_stop_at_the_same_step_though_only_one_was_told(rig, framework):
    record, first_rank = train(rig, framework, ["train", 11], ranks=2)

    for rank in (first_rank, rig.lines(f"{record.id}-1")):
        assert [(attempt["step"], attempt["train"]) for attempt in rank] == [(6, 12), (12, 12)]
    assert first_rank[1]["weights"] == uninterrupted(rig, framework, 2)


@ON_ONE_QUEUE
@BOTH
def test_a_stop_in_an_epochs_last_batch_skips_its_validation(rig, framework):
    _, (stopped, resumed) = train(rig, framework, ["train", 8])

    assert (stopped["step"], stopped["validate"], resumed["train"]) == (4, 0, 16)
    assert resumed["weights"] == uninterrupted(rig, framework)


@ON_ONE_QUEUE
@pytest.mark.parametrize(
    ("framework", "ranks", "validation"),
    [("lightning", 1, (2, 0)), ("lightning", 2, (2, 0)), ("transformers", 1, (4, 1))],
)
def test_after_a_stop_during_validation_no_more_is_trained(rig, framework, ranks, validation):
    _, (stopped, resumed) = train(rig, framework, ["validate", 2], ranks=ranks)

    assert (stopped["train"], resumed["train"]) == (8, 16)
    assert (stopped["validate"], stopped["validated"]) == validation
    assert stopped["validate"] * stopped["validated"] + resumed["validate"] == 12  # one cut short is done again
    assert resumed["weights"] == uninterrupted(rig, framework, ranks)


@ON_ONE_QUEUE
@BOTH
def test_a_job_that_dies_resumes_from_its_last_periodic_checkpoint(rig, framework):
    record, (resumed,) = train(rig, framework, ["train", 15, "crash"], save_strategy="steps", save_steps=3)

    assert (record.attempts[0].state, record.attempts[0].progress.step) == ("crashed", 7)
    assert resumed["train"] == 12
    assert resumed["weights"] == uninterrupted(rig, framework)


@ON_ONE_QUEUE
def test_the_other_lightning_package_works_and_saves_where_it_is_asked(rig):
    record, (stopped, resumed) = train(rig, "pytorch_lightning", ["train", 1], dirpath="elsewhere")

    report = record.attempts[0].progress
    assert (stopped["step"], resumed["train"]) == (1, 22)
    assert report.info["checkpoint"] == str(rig.folder / "elsewhere" / f"{record.id}-step=1.ckpt")
    assert report.info["loss"] == pytest.approx(rig.lines(f"{record.id}-loss")[1])


@ON_ONE_QUEUE
def test_a_lightning_module_that_steps_by_hand_is_saved_after_its_step(rig):
    _, (stopped, resumed) = train(rig, "lightning", ["train", 3], by_hand=True)

    assert (stopped["step"], stopped["train"], resumed["train"]) == (2, 4, 20)


@ON_ONE_QUEUE
def test_a_sigterm_that_reaches_lightning_itself_is_saved_at_once(rig):
    _, (stopped, resumed) = train(rig, "lightning", ["train", 3, "sigterm"])

    assert (stopped["train"], resumed["step"]) == (3, 12)


@ON_ONE_QUEUE
def test_a_trainer_that_keeps_only_its_best_checkpoint_keeps_that_of_the_stop(rig):
    # The worst loss counts as best, so that a later checkpoint is not it.
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    _, (stopped, resumed) = train(rig, "transformers", ["train", 11], save_strategy="epoch", save_total_limit=1, **best)

    assert (stopped["step"], resumed["train"]) == (6, 12)


@ON_ONE_QUEUE
def test_a_trainer_that_saves_only_on_a_new_best_still_saves_a_stop(rig):
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
    record, (stopped, resumed) = train(rig, "transformers", ["validate", 6], **best)

    assert record.attempts[0].progress.info["checkpoint"].endswith(f"checkpoint-{stopped['step']}")
    assert (stopped["train"], resumed["train"]) == (18, 6)


@ON_ONE_QUEUE
@BOTH
def test_the_manual_s_example_trains_and_reports(rig, framework):
    (code,) = [code for code in blocks(ROOT / "docs" / "training.md", "python") if f"jobguard.{framework}" in code]

    record = rig.wait(submit(rig, "training_frameworks:run_example", framework, code))

    assert record.state == "succeeded", f"{record.message}\n{record.stack}"
    assert (record.progress.step, record.progress.total) == (2, 2)
