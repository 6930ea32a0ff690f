"""Jobs in plain PyTorch."""

import os
import random
import subprocess
import sys

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

import jobguard
from tests.apps import jobs
from tests.apps.training_state import interrupt


class Squares(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index**2, os.getpid()])


def load_in_parallel(method):
    loader = DataLoader(Squares(), batch_size=2, num_workers=2, multiprocessing_context=method)
    squares, pids = torch.cat(list(loader)).T.tolist()
    return {"squares": squares, "loaders": sorted(set(pids) - {os.getpid()})}


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def draw(seed=None):
    if seed is not None:
        seed_all(seed)
    return [random.random(), numpy.random.random(), torch.rand(1, dtype=torch.float64).item()]


def train(interrupt_at):
    """Its weights depend on the optimiser's state and on the generator's, as a real training's do."""
    attempt = jobguard.current_attempt()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimiser = torch.optim.Adam(model.parameters())
    done = 0
    if attempt.previous:
        saved = torch.load(attempt.previous.progress.info["checkpoint"])
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        torch.set_rng_state(saved["random"])
        done = attempt.previous.progress.step
    for step in range(done + 1, 21):
        inputs = torch.randn(16, 4)
        optimiser.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimiser.step()
        jobs.note(attempt.job_id, step)
        if step in interrupt_at:
            interrupt()
        if jobguard.should_stop():
            path = f"{attempt.job_id}-{step}.pt"
            state = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "random": torch.get_rng_state()}
            torch.save(state, path)
            jobguard.progress(step, total=20, checkpoint=path)
            return None
        jobguard.progress(step, total=20)
    return [weights.tolist() for weights in model.parameters()]


def launch_ranks(mebibytes):
    """The ranks meet through files, because torch's TCP store would listen on every interface."""
    job_id = jobguard.current_attempt().job_id
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={job_id}.agents", "--rdzv-conf=store_type=file"]
    command += ["-m", "tests.apps.training_rank", str(mebibytes)]
    subprocess.run(command, check=True, env={**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
