import dataclasses
import json
from pathlib import Path

import pytest

from pipeline import UserError
from pipeline.launch.files import TOP_LEVEL_KEYS
from pipeline.launch.parallelism import Parallelism


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("num_processes: !!int abc", "line 2: not valid YAML: 'abc' is not a valid int"),
        ("main_process_ip: 2024-13-45", "line 2: not valid YAML: '2024-13-45' is not a valid timestamp"),
        ("1: 2", "1 is not a top-level key"),
        ("mixed_precison: bf16", "Did you mean mixed_precision?"),
        ("zero_stage: 3", "indent it under its section"),
        ("deepspeed_config: {zero_stag: 3}", "Did you mean zero_stage?"),
        ("deepspeed_config: {gradient_clipping: '[1'}", 'gradient_clipping is "[1", and should be a number'),
    ],
)
def test_a_mistake_in_a_launch_file_is_named(line, message):
    Path("own.yaml").write_text(f"distributed_type: DEEPSPEED\n{line}")
    with pytest.raises(UserError, match=r"own\.yaml") as raised:
        Parallelism.from_launch_file(Path("own.yaml")).check(None)
    assert message in str(raised.value)


def test_a_small_gradient_clipping_is_a_number():
    Path("own.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_clipping: 0.00001}")
    assert Parallelism.from_launch_file(Path("own.yaml")).deepspeed.get("gradient_clipping") == 1e-5


def test_a_launch_file_may_be_json_indented_with_tabs():
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}
    Path("own.json").write_text(json.dumps(config, indent="\t"))
    assert Parallelism.from_launch_file(Path("own.json")).name == "zero3"


def test_the_top_level_keys_are_those_that_accelerate_takes():
    from accelerate.commands.config.config_args import ClusterConfig

    fields = {field.name for field in dataclasses.fields(ClusterConfig)}
    assert set(TOP_LEVEL_KEYS) == fields | {"fp16", "dynamo_backend"}
