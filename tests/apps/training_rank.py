"""One rank under torchrun: holds memory until the job is told to stop."""

import os
import sys

import torch
from torch import distributed

import jobguard
from tests.apps import jobs
from tests.support.waiting import until

job_id, rank = jobguard.current_attempt().job_id, int(os.environ["RANK"])
distributed.init_process_group("gloo", f"file://{os.path.abspath(job_id)}.ranks", rank=rank, world_size=2)
held = torch.ones(int(sys.argv[1]) * jobs.MIB, dtype=torch.uint8)
jobguard.should_stop()
distributed.barrier()
jobs.note(f"{job_id}-ready", os.getpid())
until(jobguard.should_stop, timeout=jobs.LONGEST)
distributed.barrier()
jobs.note(f"{job_id}-told", rank)
distributed.destroy_process_group()
