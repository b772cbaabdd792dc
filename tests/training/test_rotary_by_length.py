"""Rotary scaling that depends on a text's length. A freshly loaded stock model, given one text, says what is right."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline import UserError
from pipeline.evaluation.likelihood import LikelihoodRequest, Likelihoods
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.validation_sets import summed_loss
from pipeline.evaluation.windows import Window
from pipeline.model.forward import ForwardSettings, TrainingModel
from pipeline.model.loading import load_model
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.runtime.processes import Processes
from tests.runs_for_tests import batch_of, model_config, train_here
from tests.training.published import FROZEN, leave_model_out_of_recipe, publish

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 8}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
SCALINGS = pytest.mark.parametrize("rope", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
TEXT = [0, *range(5, 34)]


def alone(config, weights, ids):
    model = AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(weights)
    return model(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize("grow", ["false", "true"])
def test_dynamic_scaling_still_begins_where_it_did_after_training_on_longer_blocks(grow, project):
    leave_model_out_of_recipe()
    publish("llama", max_position_embeddings=8, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    model = "model.init_from=published", f"model.grow={grow}", f"model.config.rope_parameters={json.dumps(DYNAMIC)}"
    with pytest.raises(UserError, match="would undo it"):
        train_here(*model, "model.n_positions=16")
    train_here(*model, *FROZEN, "train.steps=null", "stages=[{name: a, steps: 1}, {name: b, steps: 1, block_size: 32}]")
    scaled = AutoModelForCausalLM.from_pretrained("published", rope_parameters=DYNAMIC)
    export, ids = AutoModelForCausalLM.from_pretrained("run/model"), torch.tensor([TEXT])
    torch.testing.assert_close(export(ids).logits, scaled(ids).logits)
    assert json.loads(Path("run/model/tokenizer_config.json").read_text())["model_max_length"] == 32


@SCALINGS
def test_a_score_does_not_depend_on_the_other_texts(rope):
    publish("llama", max_position_embeddings=8 if rope is DYNAMIC else 32, rope_parameters=rope)
    model, lengths = load_model("published").model, [30, 20, 10, 9, 5]
    config, predictor = AutoConfig.from_pretrained("published"), Predictor(model)
    expected = [alone(config, model.state_dict(), TEXT[: length - 1]) for length in lengths]

    for first in (0, 1, 3):  # Each batch is shorter than the one before.
        windows = [Window(np.array(TEXT[:length]), scored=length - 1) for length in lengths[first:]]
        found = torch.cat([logits for logits, _ in predictor.scored_logits(windows)])
        torch.testing.assert_close(found, torch.cat(expected[first:]), atol=1e-4, rtol=0)

    requests = [LikelihoodRequest(TEXT[: length - 1], [TEXT[length - 1]]) for length in lengths]
    totals = Likelihoods(requests, 32, 32, 1024, Processes(), predictor.unscaled_tokens).run(predictor, lambda _: None)
    right = [each[-1].log_softmax(0)[TEXT[len(each)]].item() for each in expected]
    assert totals[:, 0].tolist() == pytest.approx(right, abs=1e-4)


@SCALINGS
def test_in_training_and_in_eval_each_masked_document_is_scaled_by_its_own_length(rope):
    config = model_config(8, architecture="llama", config={"rope_parameters": rope})
    model = fill(empty_model(config.to_transformers()), initial_weights(config, seed=0))
    rows = [[TEXT[:20], TEXT[:4]], [TEXT[:8], TEXT[:16]]]
    expected = [
        sum(
            cross_entropy(alone(config.to_transformers(), model.state_dict(), ids), torch.tensor(ids), reduction="sum")
            for ids in row
        )
        for row in rows
    ]
    batch = batch_of(torch.tensor([first + second for first, second in rows]), start_id=0)
    in_eval = summed_loss(Predictor(model), batch)
    prediction = TrainingModel(model, config, ForwardSettings(mask_documents=True)).predict(batch)
    torch.testing.assert_close(prediction.block_losses, torch.stack(expected))
    assert in_eval == pytest.approx(sum(expected).item(), abs=1e-4)
