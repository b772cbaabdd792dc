"""The environment that sbatch gets, and hands on to the job."""

import re
from collections.abc import Mapping

# sbatch's variables that would break the job, whatever its options say.
CLASHING_VARIABLES = re.compile(r"SBATCH_(GPUS(_PER_\w+)?|GRES|CPUS_PER_GPU|ARRAY_INX|ERROR|WAIT|NO_REQUEUE)")
# What Slurm, its plug-ins and its MPI servers tell a job about itself. Our srun would read much of it as options.
_OF_A_JOB = re.compile(r"(_?SLURM|SLURMD|SRUN|PMIX?)_\w+|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
# How to reach the cluster, and preferences. These come from the user's profile or the site's, and not from a job.
_OF_THE_USER = re.compile(r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|HINT|TIME_FORMAT|EXIT_ERROR)|PMIX_MCA_\w+")


def for_sbatch(environment: Mapping[str, str]) -> dict[str, str]:
    """As it would be on a login node, even if `submit` is run within another job."""
    is_in_a_job = "SLURM_JOB_ID" in environment or "SLURM_JOBID" in environment

    def is_inherited(name: str) -> bool:
        if name.startswith("SBATCH_MEM_BIND"):  # which sbatch sets for a job that has --mem-bind, and also reads
            return "SLURM_MEM_BIND" in environment
        return bool(_OF_A_JOB.fullmatch(name)) and not _OF_THE_USER.fullmatch(name)

    return {
        name: value
        for name, value in environment.items()
        if not CLASHING_VARIABLES.fullmatch(name) and not (is_in_a_job and is_inherited(name))
    }
