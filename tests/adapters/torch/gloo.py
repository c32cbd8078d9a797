"""Run a script as several gloo ranks on loopback."""

import datetime
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from processes import run_together


def launch(script, folder, size):
    """Wait for the ranks of a script that calls `serve`."""
    run_together(folder, *([script, folder, size, rank] for rank in range(size)))


def serve(jobs):
    """As one rank, run what `jobs(folder)` names, and save each result or traceback."""
    folder, size, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / f"store{size}").as_uri(), timeout, size, rank)
    found = {}
    for name, job in jobs(folder).items():
        try:
            found[name] = job()
        except Exception:
            found[name] = traceback.format_exc()
    torch.save(found, folder / f"{rank}of{size}.pt")
    dist.barrier()
    dist.destroy_process_group()


def outcomes(folder, job, size=2):
    """List what a job gave on each rank."""
    return [torch.load(folder / f"{rank}of{size}.pt")[job] for rank in range(size)]
