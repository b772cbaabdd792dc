"""A recipe at another width and length, and the widths and lengths that make a ladder for a budget."""

import math
import re
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.errors import UserError
from pipeline.model.config import ModelConfig, build_config
from pipeline.model.shape import Shape
from pipeline.recipe import Recipe

# Each rung's width and length, as shares of the top rung's. The first four cross two widths with two lengths. The last
# has few tokens for its size, so that the best size for a number of FLOPs is likely to be bracketed.
_RUNGS = ((1, 1), (1 / 2, 1), (1, 1 / 4), (1 / 2, 1 / 4), (1 / 2, 1 / 16), (3 / 2, 1 / 16))
_NEEDED_RUNGS = 4
# From this budget up, the top rung is about as long as the recipe. Loss is smoother in width than in length, along
# which it passes plateaus, so width is given up first.
_FULL_LENGTH_BUDGET = 0.25
_LONG_ENOUGH = 0.75
_LEAST_STEPS = 10
_LEAST_WIDTH = 8
_MOST_KEPT_HEADS = 4
# Fields of a config that grow with the model's width, and with that of a head.
_WIDTHS = re.compile(r"intermediate_size|ffn_(dim|hidden_size)|lora_rank|time_step_rank|embed_proj_dim|lru_width")
_HEAD_WIDTHS = ("query_pre_attn_scalar", "rotary_dim")


@dataclass(frozen=True)
class Scaled:
    """A recipe with its model's config."""

    recipe: Recipe
    config: ModelConfig
    least_heads: int | None = None
    """For `migrations/ladders.py`: how many heads its narrower versions keep."""
    _configs: dict[str, ModelConfig] = field(default_factory=dict, compare=False, repr=False)
    """Those of other widths, each of which takes a while to measure."""

    @property
    def shape(self) -> Shape:
        return self.config.shape

    @property
    def tokens(self) -> int:
        return sum(stage.tokens for stage in self.recipe.resolved_stages())

    @property
    def steps(self) -> int:
        return self.recipe.resolved_stages()[-1].last_step

    @property
    def flops_per_token(self) -> int:
        return self.flops // self.tokens

    @property
    def flops(self) -> int:
        return sum(
            stage.tokens * self.shape.flops_per_token(stage.block_size) for stage in self.recipe.resolved_stages()
        )

    def with_width(self, width: float) -> "Scaled":
        """As near `width` as whole heads allow, with the same depth and proportions."""
        recipe, optimizer = self.recipe, self.recipe.optimizer
        model = recipe.model.model_copy(update=self._shape_keys(max(width, _LEAST_WIDTH)))
        if optimizer.is_ours:  # a user's own would get the scaled weights without the learning rates
            optimizer = optimizer.model_copy(update={"base_width": optimizer.base_width or self.shape.n_embd})
        key = model.model_dump_json()
        if key not in self._configs:
            unsized = model.model_copy(update={"vocab_size": None})
            self._configs[key] = build_config(unsized, recipe.data.block_size, self.shape.vocab_size, 0)
        return Scaled(recipe.model_copy(update={"model": model, "optimizer": optimizer}), self._configs[key])

    def with_size(self, share: float) -> "Scaled":
        """At the width that has about this share of the FLOPs per token."""
        low, high = sorted([share, math.sqrt(share)])  # FLOPs go with the width, or at most with its square
        widths = [self.shape.n_embd * low * (high / low) ** (n / 50) for n in range(51)]
        wanted = share * self.flops_per_token
        above = bisect(widths, wanted, key=lambda width: self.with_width(width).flops_per_token)
        nearest = map(self.with_width, widths[max(0, above - 1) : above + 1])
        return min(nearest, key=lambda each: abs(math.log(each.flops_per_token / wanted)))

    def with_length(self, share: float) -> "Scaled":
        """On at most this share of the tokens, but at least one block in each stage.

        The batch and the steps each go with its square root, as the best batch does. With the recipe's batch, a short
        run would measure its lack of steps.
        """
        recipe, optimizer, stages, sizes = self.recipe, self.recipe.optimizer, self.recipe.resolved_stages(), []
        for stage in stages:
            blocks = max(1, int(share * stage.tokens) // stage.block_size)
            least_steps = math.ceil(_LEAST_STEPS * stage.steps / self.steps)
            batch = max(1, min(round(stage.batch_tokens // stage.block_size * math.sqrt(share)), blocks // least_steps))
            sizes.append({"steps": blocks // batch, "tokens": None, "batch_tokens": batch * stage.block_size})
        if recipe.stages:
            resized = [given.model_copy(update=size) for given, size in zip(recipe.stages, sizes, strict=True)]
            recipe = recipe.with_train(batch_tokens=sizes[0]["batch_tokens"]).model_copy(update={"stages": resized})
        else:
            recipe = recipe.with_train(**sizes[0])
        scaled, warmup, span = Scaled(recipe, self.config), optimizer.warmup_steps, optimizer.schedule_tokens
        lengths = {
            "warmup_steps": warmup and math.ceil(warmup * recipe.resolved_stages()[0].steps / stages[0].steps),
            "schedule_tokens": span and max(1, span * scaled.tokens // self.tokens),
        }
        return Scaled(recipe.model_copy(update={"optimizer": optimizer.model_copy(update=lengths)}), self.config)

    def _shape_keys(self, width: float) -> dict[str, object]:
        """The `model` keys that change: the shared ones, and the family's other widths in `config`."""
        model, shape, family = self.recipe.model, self.shape, self.config.family
        if abs(width / shape.n_embd - 1) < 0.01:
            return {}
        keys = self._attention_keys(width) if family.field("n_head") else {"n_embd": _rounded(width)}
        # Also where it is a default, which is rounded up to 32: too coarse for a narrow model.
        if isinstance(self.config.settings.get("n_inner"), int):
            keys["n_inner"] = _rounded(shape.n_inner * keys["n_embd"] / shape.n_embd)
        shared = {family.field(key) or key: value for key, value in keys.items()}
        config = {name: shared.get(family.canonical(name), value) for name, value in model.config.items()}
        head_share = keys.get("head_dim", keys["n_embd"] / keys.get("n_head", 1)) * shape.n_head / shape.attention_width
        for name in sorted(family.defaults.keys() - shared.keys()):
            value = getattr(self.config.meta_model.config, name, None)
            if type(value) is int and value > 0:
                if _WIDTHS.search(name):
                    config[name] = _rounded(value * keys["n_embd"] / shape.n_embd)
                elif name in _HEAD_WIDTHS:
                    config[name] = 2 * max(1, int(value * head_share / 2))
        return {**keys, "config": config}

    def _attention_keys(self, width: float) -> dict[str, int]:
        """The width and the heads. A narrower model has fewer heads, of about the same size, for as long as it can.

        Narrow heads take longer to learn where to look, which would make every rung worse than its size explains.
        """
        model, shape, family = self.recipe.model, self.shape, self.config.family
        share = width / shape.n_embd
        attention, heads = share * shape.attention_width, max(1, round(share * shape.n_head))
        if family.field("qk_rope_head_dim"):  # Latent attention's heads have parts that can't be narrowed alike.
            return {"n_embd": _rounded(width), "n_head": heads, "n_kv_head": heads}
        group = shape.n_head // (self.config.settings.get("n_kv_head") or shape.n_head)
        if not self.least_heads and share * shape.n_head < 2:  # One wide head does better than two narrow ones.
            heads = 1
        least_heads = self.least_heads or min(group, _MOST_KEPT_HEADS)  # Those that share their keys stay together.
        heads = max(heads, min(shape.n_head, least_heads, int(attention / _LEAST_WIDTH)))
        if model.init == "local":  # which needs heads of some width
            heads = max(1, min(heads, int(attention / _LEAST_WIDTH)))
        kv_heads = max(1, round(heads / group))
        heads = heads if heads < group else kv_heads * group
        head_dim = _rounded(attention / heads)
        # Whether the heads together may have another width than the model. OLMoE's, for one, may not.
        is_apart = (model.head_dim and "head_dim" in family.defaults) or shape.attention_width != shape.n_embd
        keys = {"n_embd": _rounded(width) if is_apart else heads * head_dim, "n_head": heads}
        for key, value in (("n_kv_head", kv_heads), ("head_dim", head_dim)):  # Left open, they follow the others.
            is_in_config = hasattr(self.config.meta_model.config, family.field(key) or "")
            if is_in_config and (getattr(model, key) or model.config or model.config_from):
                keys[key] = value
        return keys


def choose_rungs(target: Scaled, budget: float) -> list[Scaled]:
    """Cheapest first. Together they take at most `budget` of the target's FLOPs."""
    if not 0 < budget <= 1:
        raise UserError(f"--budget is {budget:g}, and should be a share of the recipe's FLOPs up to 1, such as 0.25.")
    if target.shape.n_embd < 2 * _LEAST_WIDTH:
        raise UserError(f"model.n_embd is {target.shape.n_embd}, too narrow to have narrower versions. Just train it.")
    if rungs := _rungs(target, budget):
        return sorted(rungs, key=lambda rung: rung.flops)
    larger = (digit / 10**power for power in range(9, -1, -1) for digit in (1, 2, 5))
    enough = next((each for each in larger if budget < each <= 1 and _rungs(target, each)), None)
    raise UserError(
        f"--budget {budget:g} is too small for this recipe: its rungs would have fewer than {_LEAST_STEPS} steps. "
        + (f"Try --budget {enough:g}." if enough else "A run this short is best just trained.")
    )


def _rungs(target: Scaled, budget: float) -> list[Scaled]:
    """The widest ladder that is long enough, or else the narrowest. Empty if the budget allows none."""
    wanted_length = min(1, math.sqrt(budget / _FULL_LENGTH_BUDGET))

    def ladder_below(top: float) -> tuple[list[tuple[Scaled, float]], float]:
        """Each rung's model and length, and the top rung's length."""
        models = [(target.with_width(min(width * top, target.shape.n_embd)), length) for width, length in _RUNGS]
        cost = sum(model.flops_per_token * length for model, length in models) / target.flops_per_token
        return models, min(1, budget / cost)

    tops = list(_top_widths(target.shape.n_embd))
    first = bisect(tops, False, hi=len(tops) - 1, key=lambda top: ladder_below(top)[1] >= _LONG_ENOUGH * wanted_length)
    models, top_length = ladder_below(tops[first])
    rungs = [model.with_length(top_length * length) for model, length in models]
    rungs = [rung for rung in rungs if rung.steps >= _LEAST_STEPS]
    return rungs if len(rungs) >= _NEEDED_RUNGS else []


def _top_widths(n_embd: int) -> Iterator[float]:
    """The widths to try for the top rung, widest first. A much narrower model no longer resembles the recipe's."""
    least = max(n_embd / 6, min(24, n_embd / 2), 2 * _LEAST_WIDTH)
    width = 0.97 * n_embd
    while width > least:
        yield width
        width *= 0.97
    yield least


def _rounded(width: float) -> int:
    """To a multiple of 8 for the GPU's kernels, unless that is too coarse. Rotary positions need it even."""
    multiple = 8 if width >= 32 else 4 if width >= 16 else 2
    return multiple * max(1, round(width / multiple))
