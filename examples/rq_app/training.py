"""Train a digit classifier in a way that can be watched, stopped and taken up again. It knows of no queue."""

from __future__ import annotations

import os
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import jobguard

from . import settings

# A job that is killed outright gets no chance to save, so it also saves as it goes.
EPOCHS_BETWEEN_CHECKPOINTS = 25


@dataclass
class Checkpoint:
    model: MLPClassifier
    epoch: int = 0
    accuracy: float | None = None


def train(epochs: int, batch_size: int, hidden: int) -> float | None:
    """Return the accuracy on held-out digits. Each batch holds `batch_size * hidden` activations in memory."""
    attempt = jobguard.current_attempt()  # None when called directly, as from a notebook
    path = checkpoint_path(attempt.job_id if attempt else "direct")

    state = Checkpoint(MLPClassifier(hidden_layer_sizes=[hidden], shuffle=False, random_state=0))
    if attempt and (previous := attempt.previous):
        if path.exists():
            state = load(path)
        if previous.progress:
            batch_size = previous.progress.info["batch_size"]
        if previous.state == "oom":
            batch_size = max(1, batch_size // 2)

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    state.model.batch_size = batch_size = min(batch_size, len(x))
    started_from = state.epoch

    def report() -> None:
        jobguard.progress(
            state.epoch, epochs, accuracy=state.accuracy, batch_size=batch_size, started_from=started_from
        )

    report()  # Before the first batch: if that one runs out of memory, the next attempt needs its size.
    while state.epoch < epochs and not jobguard.should_stop():
        # Seeded by the epoch, so that a resumed run ends with the same weights as an uninterrupted one.
        order = np.random.default_rng(state.epoch).permutation(len(x))
        state.model.partial_fit(x[order], y[order], classes=range(10))
        state.epoch += 1
        state.accuracy = round(float(state.model.score(x_test, y_test)), 4)
        if state.epoch % EPOCHS_BETWEEN_CHECKPOINTS == 0:
            save(state, path)
        report()
    save(state, path)
    return state.accuracy


def checkpoint_path(job_id: str) -> Path:
    return settings.DATA_DIR / "checkpoints" / f"{job_id}.pickle"


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Write beside the old checkpoint and rename, so that a kill at any moment leaves a whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, because a worker that was cut off may still be saving while the retry runs.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
        pickle.dump(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def load(path: Path) -> Checkpoint:
    checkpoint: Checkpoint = pickle.loads(path.read_bytes())
    return checkpoint
