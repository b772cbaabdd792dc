"""What to run on a GPU that is at hand for minutes, in parts of under eight, the most valuable first.

    python benchmarks/gpu_check.py FOLDER [PART ...] [--rehearse]

It needs no network. Each part goes on after a step that fails or overruns, and writes `FOLDER/PART.tar.gz`, which has
each step's output and a `steps.json`. It is rewritten after every step, so a part that is cut off keeps what it
had. `--rehearse` runs the same commands on a CPU, with a small model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 465
PYTEST = ["-m", "pytest", "-v", "-p", "no:cacheprovider", f"{ROOT}/tests/training/test_on_gpu.py", "-k"]


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]
    """Python's."""
    most_seconds: float = PART_SECONDS


def parts(rehearse: bool) -> dict[str, list[Step]]:
    """Steps run in an empty folder, and what they write to `out/` there goes in the archive."""
    row, scripts = "rehearsal" if rehearse else "h100", ROOT / "benchmarks"
    throughput = [f"{scripts}/throughput.py", row, "--rounds", "1", "--only"]
    small = ["model={n_layer: 1, n_head: 2, n_embd: 32}", "data.block_size=16", "train.batch_tokens=64"]
    text, held_out = (ROOT / "README.md", ROOT / "LICENSE") if rehearse else ("python://stdlib", ROOT / "README.md")
    real = [
        "data.block_size=1024",
        "train={batch_tokens: 65536, steps: 200, compile: true}",
        "optimizer.warmup_steps=20",
    ]
    real += ["model={n_layer: 12, n_head: 12, n_embd: 768, initializer_range: 0.02}", "optimizer.lr=3e-3"]
    short = [*small, "train.steps=3", "data.tokenizer=bytes", "eval.max_tokens=64"] if rehearse else real
    train = ["train", "tiny", f"data.sources={text}", "run_dir=run", "train.verify=true", *short]
    large = small if rehearse else ["llama-1b", "train.compile=true", "train.batch_tokens=65536"]
    engines = "check_passes and fsdp-muon" if rehearse else "check_passes"
    side_by_side = [] if rehearse else ["-n", "4"]  # most of a test's time is spent compiling
    return {
        "figures": [
            Step("check", ["-m", "pipeline", "check", *(small if rehearse else []), "--output", "out/check.json"], 170),
            Step("throughput", [*throughput, "ours", "Trainer, tuned"], 200),
            Step("profile", [f"{scripts}/profile_step.py", row, "--output", "out"], 80),
        ],
        "train": [
            Step("train", ["-m", "pipeline", *train], 380),
            Step("eval", ["-m", "pipeline", "eval", "./run", str(held_out)], 80),
        ],
        "tests": [
            Step("tests", [*PYTEST, "precision" if rehearse else "not check_passes and not search", *side_by_side]),
            *([] if rehearse else [Step("search", [*PYTEST, "search"])]),  # it fills the GPU
        ],
        "engines": [Step("engines", [*PYTEST, engines, *(["--collect-only"] if rehearse else side_by_side)])],
        "fp8": [
            Step(precision, ["-m", "pipeline", "check", *large, f"train.precision={precision}", *output], 230)
            for precision in ("fp8", "bf16")
            for output in [["--output", f"out/{precision}.json"]]
            if not (rehearse and precision == "bf16")
        ],
        "memory": [Step("memory", [f"{scripts}/memory.py", "--rehearse" if rehearse else "--gpu"])],
    }


def run_step(step: Step, work: Path, seconds: float) -> str:
    """How it ended."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    ours = {"PYTHONPATH": path, "PIPELINE_CACHE": f"{work}/cache", "PYTHONUNBUFFERED": "1"}
    ours |= {"PIPELINE_TEST_GPU": "1", "PIPELINE_TEST_REPORTS": f"{work}/out"}
    with (work / "out" / f"{step.name}.log").open("w") as log:
        command = [sys.executable, *step.arguments]
        process = psutil.Popen(command, cwd=work, env=os.environ | ours, stdout=log, stderr=subprocess.STDOUT)
        try:
            return "failed" if process.wait(seconds) else "ok"
        except psutil.TimeoutExpired:
            for each in (*process.children(recursive=True), process):  # they would keep the GPU's memory
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            return "out of time"


def run_part(name: str, steps: list[Step], folder: Path, seconds: float = PART_SECONDS) -> bool:
    deadline, outcomes = time.monotonic() + seconds, {}
    with TemporaryDirectory() as scratch:
        (out := Path(scratch, "out")).mkdir()
        for step in steps:
            began = time.monotonic()
            allowed = min(step.most_seconds, deadline - began)
            outcome = run_step(step, out.parent, allowed) if allowed > 0 else "not started"
            outcomes[step.name] = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
            log = "".join(path.read_text(errors="replace") for path in out.glob(f"{step.name}.log"))
            print(f"== {name}, {step.name}: {outcomes[step.name]}", *log.splitlines()[-20:], sep="\n", flush=True)
            for record in out.parent.glob("run/*.json*"):
                shutil.copy(record, out)
            (out / "steps.json").write_text(json.dumps(outcomes, indent=1))
            shutil.make_archive(str(folder / name), "gztar", out)
    return all(each["outcome"] == "ok" for each in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts(False))}. By default all")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    known = parts(options.rehearse)
    if unknown := set(options.parts) - known.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}")
    if not options.rehearse and not shutil.which("nvidia-smi"):
        parser.error("there is no NVIDIA driver here. --rehearse runs on a CPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    passed = [run_part(name, known[name], options.folder) for name in options.parts or known]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
