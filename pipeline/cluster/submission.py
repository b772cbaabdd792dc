"""The folder that one `pipeline submit` keeps. Each has its own, so none changes what a queued job will run."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.runs.folder import RunFolder


@dataclass(frozen=True)
class Submission:
    path: Path

    @classmethod
    def next_in(cls, run: RunFolder) -> "Submission":
        """`slurm/1`, `slurm/2` and so on. The folder is not made yet."""
        taken = [int(path.name) for path in run.slurm.glob("*") if path.name.isdecimal()]
        return cls(run.slurm.absolute() / str(max(taken, default=0) + 1))

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def launch(self) -> Path:
        return self.path / "launch.yaml"

    @property
    def deepspeed(self) -> Path:
        """A copy of the launch file's `deepspeed_config_file`, if it names one."""
        return self.path / "deepspeed.json"

    @property
    def check_result(self) -> Path:
        return self.path / "check.json"

    @property
    def log_pattern(self) -> str:
        """`log`, as sbatch's `--output` spells it."""
        return str(Submission(Path(str(self.path).replace("%", "%%"))).log("%j"))

    def log(self, job_id: str) -> Path:
        return self.path / f"job-{job_id}.log"

    def starts(self, job_id: str) -> Path:
        """How far the work had got each time that the job started."""
        return self.path / f"job-{job_id}.starts"

    def early_failures(self, job_id: str) -> Path:
        """A line for each start in a row that failed within its first hour."""
        return self.path / f"job-{job_id}.failures"
