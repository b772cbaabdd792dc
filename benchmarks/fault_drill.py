"""Kills a run at random moments, resumes it under another launch each time, and compares it with an unbroken run.

    python benchmarks/fault_drill.py [--kills 200] [--experts]

A checkpoint is written at every step, only one is kept, and the mirror copies without a pause, so many kills land
inside a write, a copy or a removal. A kill is SIGKILL, to every process or to just one, and after some the run folder
is deleted too. It exits 1 if a whole checkpoint is ever lost, if a launch starts from any but the newest, or if the run
ends with other losses than the unbroken one.
"""

import argparse
import json
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import forking
import yaml
from harness import describe_machine, scratch, write_recipe

from pipeline import load_recipe, train
from pipeline.runs import journal, mirror
from pipeline.runs.mirror_store import RECEIPT

PROCESSES = {"single": [1], "ddp": [2, 3], "fsdp": [1, 2, 2, 3], "hsdp": [4], "tp": [2, 4], "sp": [2, 4]}
PROCESSES["ep"] = [2, 4]
PROCESSES |= dict.fromkeys(["zero1", "zero2", "zero3", "zero3-offload"], (1, 2, 2, 3))
ROUTING = {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
EXPERTS = {"architecture": "glm4_moe", "n_inner": 16, "config": ROUTING}
STEPS_A_LAUNCH, GRACE_SECONDS = 4, 6
RUN, MIRROR = Path("broken"), Path("mirror")
OVERRIDES = [f"run_dir={RUN}", f"checkpoint.mirror={MIRROR}", "trackers=[]"]


def train_until_killed(micro_batch_size: int) -> None:
    mirror._LOOK_SECONDS = 0
    saving = ["checkpoint.every_steps=1", "checkpoint.keep=1"]
    train(load_recipe("recipe.yaml", [*OVERRIDES, *saving, f"train.micro_batch_size={micro_batch_size}"]))


def newest_whole_steps() -> tuple[int, int]:
    """In the run folder and in the mirror."""
    here, there = RUN.glob("checkpoints/step-*"), MIRROR.glob(f"checkpoints/step-*/{RECEIPT}")
    steps = [[int(path.name[5:]) for path in paths] for paths in (here, (receipt.parent for receipt in there))]
    return max(steps[0], default=0), max(steps[1], default=0)


def half_copied() -> set[Path]:
    return {folder for folder in MIRROR.glob("checkpoints/step-*") if not (folder / RECEIPT).exists()}


def status() -> dict:
    with suppress(FileNotFoundError):
        return json.loads((RUN / "status.json").read_text())
    return {"launch": None}


def launch_and_kill(chance: random.Random, engines: list[str], earlier_launches: set[str | None]) -> list[str]:
    """Returns what the kill is to be counted under."""
    engine, (here, there) = chance.choice(engines), newest_whole_steps()
    moment = chance.choices(["during start-up", "while training", "as a copy began"], [1, 3, 1])[0]
    if there > here and chance.random() < 0.3:
        moment = "during a restore"
    first, drafts, copies = max(here, there), set(RUN.glob(".mirror-*")), half_copied()
    workers = forking.start(engine, chance.choice(PROCESSES[engine]), train_until_killed, chance.choice([2, 3, 8]))

    def fail(problem: str) -> NoReturn:
        raise SystemExit(f"Under {engine} x {len(workers)}, {problem}:\n{forking.LOG.read_text()[-4000:]}")

    def wait_for(condition: Callable[[], object], every_seconds: float = 0.02) -> None:
        while not condition():
            if not all(worker.is_alive() for worker in workers):
                fail("a launch ended by itself")
            time.sleep(every_seconds)

    def has_trained(steps: int) -> bool:
        return journal.last_line(RUN / "metrics.jsonl").get("step", 0) >= first + steps

    if moment == "during a restore":
        wait_for(lambda: set(RUN.glob(".mirror-*")) - drafts or status()["launch"] not in earlier_launches, 0.005)
    else:
        wait_for(lambda: status()["launch"] not in earlier_launches)
        if status()["step"] != first:
            fail(f"the launch started from step {status()['step']}, though {first} was whole")
    if moment == "as a copy began":
        wait_for(lambda: half_copied() - copies or has_trained(STEPS_A_LAUNCH), 0.005)
    else:
        steps = chance.randint(1, STEPS_A_LAUNCH)
        wait_for(lambda: moment != "while training" or has_trained(steps))
        time.sleep(chance.uniform(0, 0.03))

    victims = workers if chance.random() < 0.5 else [chance.choice(workers)]
    stop(workers, victims)
    if any(now < before for now, before in zip(newest_whole_steps(), (here, there), strict=True)):
        fail(f"the newest whole checkpoints went from steps {here, there} to {newest_whole_steps()}")
    earlier_launches.add(status()["launch"])
    notes = {
        "one process of several": len(victims) < len(workers),
        "left a checkpoint half written or half removed": any(RUN.glob("checkpoints/.*")),
        "left one half copied or half removed in the mirror": half_copied() - copies,
        "left a restore half done": there > newest_whole_steps()[0],
        "lost the run folder": chance.random() < 0.15,
    }
    if notes["lost the run folder"]:
        shutil.rmtree(RUN)
    return [engine, moment, *(note for note, holds in notes.items() if holds)]


def stop(workers: list[BaseProcess], victims: list[BaseProcess]) -> None:
    """The others get what a launcher gives them: SIGTERM, and SIGKILL if that isn't enough."""
    for victim in victims:
        victim.kill()
    for victim in victims:
        victim.join()
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
        worker.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--launch", nargs="+", choices=PROCESSES, help="by default all that suit the model")
    parser.add_argument("--experts", action="store_true", help="a mixture of experts that its biases balance")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="make no more kills after this long")
    options = parser.parse_args()
    engines = options.launch or [name for name in [*PROCESSES, "fsdp"] if name != "ep" or options.experts]
    model = EXPERTS if options.experts or "ep" in engines else None
    deadline = time.monotonic() + 60 * options.minutes
    chance, counts, launches = random.Random(options.seed), Counter[str](), {None}
    with scratch():
        recipe = yaml.safe_load((path := write_recipe(2, 32, 257, 16, model, batch_tokens=8 * 16)).read_text())
        recipe["stages"] = [  # short, so that many kills land at a boundary
            {"name": f"s{n}", "steps": 7, "batch_tokens": 128 << n % 2, "block_size": 16 << n % 3 // 2}
            for n in range(options.kills * STEPS_A_LAUNCH // 7 + 4)
        ]
        path.write_text(yaml.safe_dump(recipe))
        forking.launch("single", 1, train, load_recipe("recipe.yaml", ["run_dir=unbroken", "trackers=[]"]))
        kills = 0
        while kills < options.kills and time.monotonic() < deadline:
            counts.update(notes := launch_and_kill(chance, engines, launches))
            kills += 1
            print(f"kill {kills}, at step {max(newest_whole_steps())}: {', '.join(notes)}", flush=True)
        last_kill = max(newest_whole_steps())
        forking.launch("single", 1, train, load_recipe("recipe.yaml", OVERRIDES))
        broken, unbroken = (list(journal.read_lines(Path(name, "metrics.jsonl"))) for name in (RUN, "unbroken"))
        state, results = status()["state"], ("metrics.jsonl", "model/model.safetensors")
        mirrored = all((RUN / name).read_bytes() == (MIRROR / name).read_bytes() for name in results)
    each_once = [line["step"] for line in broken] == list(range(1, len(unbroken) + 1))
    gaps = {
        key: max(abs(a[key] - b[key]) for a, b in zip(broken, unbroken, strict=True)) for key in ("loss", "grad_norm")
    }
    print(f"\n{describe_machine()}\n{kills} kills, up to step {last_kill}: {dict(sorted(counts.items()))}")
    print(f"The run is {state}. Each of its {len(unbroken)} steps is recorded once: {each_once}.")
    print(f"The mirror has the same metrics and model: {mirrored}.")
    print(f"Largest difference from the unbroken run: loss {gaps['loss']:.1e}, gradient norm {gaps['grad_norm']:.1e}")
    raise SystemExit(not (each_once and mirrored) or max(gaps.values()) > 1e-4)


if __name__ == "__main__":
    main()
