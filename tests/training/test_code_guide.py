"""docs/guides/code-model.md"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import generate
from pipeline.cli import app
from pipeline.evaluation import generation
from pipeline.tokenization.tokenizer import load_tokenizer
from tests.runs_for_tests import metrics

PAGE = (Path(__file__).parents[2] / "docs/guides/code-model.md").read_text()
SMALLER = [
    "data.tokenizer.train=400",
    "data.dedup=false",
    "model={n_layer: 1, n_embd: 16}",
    "train={steps: 3, batch_tokens: 8192}",
    "eval={samples: 0, max_tokens: 1024}",
]


def bash(script):
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    return subprocess.check_output(["bash", "-ec", script], env=os.environ | {"PATH": path}, text=True)


def test_the_guide_leads_from_repositories_to_a_model_that_fills_a_gap(monkeypatch, capsys):
    """Cut down to three small packages and a few steps."""
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))
    bash(re.sub("for name in .*;", "for name in json html wsgiref;", blocks["sh"]))
    Path("code.yaml").write_text(blocks["yaml"])
    prompts, writer = [], generation._writer
    monkeypatch.setattr(generation, "_writer", lambda *given: lambda ids: prompts.append(ids) or writer(*given)(ids))

    results = []
    for command in re.findall(r"^\$ pipeline (.*)", PAGE, re.MULTILINE):
        arguments = bash(f"printf '%s\\0' {command}").split("\0")[:-1]
        results.append(CliRunner().invoke(app, arguments + (SMALLER if "code.yaml" in arguments else [])))
        assert results[-1].exit_code == 0, results[-1].exception
    prepared, _, _, filled, scored = results

    assert "repos: held out 1 of the 3 groups, by folder." in prepared.stderr
    assert re.search(r"block 0 ---\n<\|endoftext\|><\|file\|>\w+/__init__.py\n", prepared.stdout)
    tokenizer = load_tokenizer("runs/code/model")
    assert prompts[0] == tokenizer.pretrained.encode("<|endoftext|><|file|>httpx/_client.py\n")
    assert prompts[1][0] == tokenizer.fim_markers.prefix and filled.stdout.rstrip().endswith(" = name")
    assert float(scored.stdout.splitlines()[1].split()[2]) == pytest.approx(metrics("runs/code")[-1]["val_loss"], 1e-5)
    assert "<|fim_prefix|><|file|>" in "".join(
        CliRunner().invoke(app, ["batch", "runs/code", str(step)]).stdout for step in (1, 2, 3)
    )

    generate("runs/code", "<|file|>a.py", max_new_tokens=1)
    assert tokenizer.backend.token_to_id("<|file|>") not in prompts[-1]
    assert "add --parse-special-tokens" in capsys.readouterr().err
