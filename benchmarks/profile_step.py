"""Profiles one step of a row of `throughput.py`, inside a real run.

    python benchmarks/profile_step.py h100 --output FOLDER

Writes `profile.txt`, the operators by time, and `trace.json`, for Perfetto.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from harness import scratch
from throughput import ROWS, write_work

from pipeline import Callback, load_recipe, train
from pipeline.training.callbacks import Run


class StepProfiler(Callback):
    uses_model = False

    def __init__(self, profiler: torch.profiler.profile) -> None:
        self.profiler = profiler

    def on_step_end(self, run: Run) -> None:
        self.profiler.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--output", type=lambda path: Path(path).resolve(), required=True)
    options = parser.parse_args()
    work = ROWS[options.row]
    options.output.mkdir(parents=True, exist_ok=True)

    def write(profiler: torch.profiler.profile) -> None:
        order = "self_device_time_total" if work.on_gpu else "self_cpu_time_total"
        (options.output / "profile.txt").write_text(profiler.key_averages().table(sort_by=order, row_limit=40))
        profiler.export_chrome_trace(str(options.output / "trace.json"))

    schedule = torch.profiler.schedule(wait=work.warm_up, warmup=1, active=1, repeat=1)
    with scratch(), torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        train(load_recipe(write_work(replace(work, steps=work.warm_up + 3))), [StepProfiler(profiler)])
    print(f"The profile is in {options.output}")


if __name__ == "__main__":
    main()
