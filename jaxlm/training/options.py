"""The config's sections that belong to training, and the whole config as frozen dataclasses."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal, Self

from jaxlm.data.options import DataConfig, TokenizerConfig
from jaxlm.errors import require
from jaxlm.util.markers import COUNT, FRACTION, MAY_CHANGE, NOT_NEGATIVE, POSITIVE, Range

# An interval that is None has its usual value, times the least of 1, 2, 5, 10, 20... that gives a
# run at most so many lines, evaluations and checkpoints.
USUAL_INTERVALS = {"log_every": 10, "eval_every": 100, "save_every": 500}
_MOST_INTERVALS = {"log_every": 10_000, "eval_every": 100, "save_every": 100}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelChoice:
    """The keys of the `model` section that belong to no family."""

    family: Annotated[
        str,
        "mingru, minlstm, hybrid, transformer, llama, qwen3_5, gemma3, lfm2, gpt_neox, recursive, "
        "pegasus, bart, t5, hybrid_llama, hybrid_transformer or your own.",
    ] = "transformer"
    pretrained: Annotated[str | None, "A model to start from. It decides the family, sizes and tokenizer."] = None
    lora_rank: Annotated[int, "Above 0, freeze the weights and train LoRA adapters of this rank.", NOT_NEGATIVE] = 0
    lora_alpha: Annotated[float, "Adapters are scaled by lora_alpha / lora_rank.", NOT_NEGATIVE] = 16.0
    lora_targets: Annotated[tuple[str, ...], "The layers to adapt, as in q_proj,v_proj or mlp. Empty means all."] = ()
    frozen: Annotated[tuple[str, ...], "Weights that do not train, as in embed,blocks.0. Not with LoRA."] = ()
    frozen_dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "int8", "nf4"],
        "Of a LoRA base's and a teacher's matrices. auto is bfloat16 if they are stored and computed so.",
    ] = "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    name: Annotated[str, "What training minimises: next_token, dpo, distill, match_attention or your own."] = (
        "next_token"
    )
    beta: Annotated[float, "DPO's. A larger one keeps the model nearer to where it began.", POSITIVE] = 0.1
    teacher: Annotated[str | None, "The model to distil. A new student takes its tokenizer."] = None
    temperature: Annotated[float, "Divides both models' logits in distillation.", POSITIVE] = 1.0
    label_weight: Annotated[
        float, "The share of distillation's loss that is the text's own cross-entropy.", Range(at_least=0, at_most=1)
    ] = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Annotated[Literal["adamw", "adafactor", "muon"], "Muon is for the blocks' matrices, beside AdamW."] = "adamw"
    learning_rate: Annotated[float, "The peak rate.", NOT_NEGATIVE] = 3e-4
    schedule: Annotated[
        Literal["constant", "linear", "cosine", "trapezoid"], "After the warm-up. A trapezoid is flat, then linear."
    ] = "constant"
    warmup_steps: Annotated[int, "Steps over which the rate rises from 0.", NOT_NEGATIVE] = 0
    decay_fraction: Annotated[float, "The part of a trapezoid that decays.", Range(above=0, at_most=1)] = 0.5
    final_fraction: Annotated[float, "Where a decay ends, as a part of the peak rate.", NOT_NEGATIVE] = 0.0
    weight_decay: Annotated[float, "Decoupled, and multiplied by the rate.", NOT_NEGATIVE] = 0.01
    decay_all: Annotated[bool, "Decay biases and norms too."] = False
    clip_norm: Annotated[
        float | None, "The largest global gradient norm. 0 or None turns clipping off.", NOT_NEGATIVE
    ] = 1.0
    beta1: Annotated[float, "AdamW's momentum.", FRACTION] = 0.9
    beta2: Annotated[float, "AdamW's decay of squared gradients.", FRACTION] = 0.999
    eps: Annotated[float, "AdamW's epsilon.", NOT_NEGATIVE] = 1e-8
    muon_scale: Annotated[float, "Muon's rate as a multiple of learning_rate.", NOT_NEGATIVE] = 3.0
    muon_momentum: Annotated[float, "Muon's momentum.", FRACTION] = 0.85


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Annotated[int | None, "Optimiser steps. If set, it wins over epochs.", NOT_NEGATIVE, MAY_CHANGE] = None
    epochs: Annotated[float | None, "Passes over the training data.", NOT_NEGATIVE, MAY_CHANGE] = 1.0
    batch_size: Annotated[int, "Rows in a micro-batch, over all devices.", COUNT] = 32
    accumulation_steps: Annotated[int, "Micro-batches in a step.", COUNT] = 1
    chunk_len: Annotated[
        int,
        "Above 0, a recurrent model reads a row this many tokens at a time, with the whole row's gradient.",
        NOT_NEGATIVE,
        MAY_CHANGE,
    ] = 0
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "bf16"], "Of matrix products. auto is bfloat16 where the device has it."
    ] = "auto"
    deterministic: Annotated[
        bool, "Use only deterministic GPU kernels, which exact resuming needs there.", MAY_CHANGE
    ] = False
    log_every: Annotated[
        int | None,
        "Steps between lines of metrics. 0 turns an interval off. None means 10, or more in a long run.",
        NOT_NEGATIVE,
        MAY_CHANGE,
    ] = None
    eval_every: Annotated[
        int | None,
        "Steps between evaluations. The first and last step always have one. None means 100, or more in a long run.",
        NOT_NEGATIVE,
        MAY_CHANGE,
    ] = None
    save_every: Annotated[
        int | None,
        "Steps between checkpoints. The last step and each new best always have one. "
        "None means 500, or more in a long run.",
        NOT_NEGATIVE,
        MAY_CHANGE,
    ] = None
    sample_every: Annotated[int, "Steps between samples of text.", NOT_NEGATIVE, MAY_CHANGE] = 0
    patience: Annotated[
        int, "Stop after this many evaluations in a row without a new best. 0 never stops.", NOT_NEGATIVE, MAY_CHANGE
    ] = 0
    eval_unit: Annotated[Literal["steps", "epochs"], "What eval_every counts.", MAY_CHANGE] = "steps"
    eval_batches: Annotated[int, "Evaluate on a fixed subset of this many batches. 0 means all.", NOT_NEGATIVE] = 0
    eval_carry_state: Annotated[
        bool, "Validate a recurrent model with its state carried through each document, not from zero in each row."
    ] = False
    eval_train: Annotated[bool, "Also evaluate as many batches of the training data, with dropout off.", MAY_CHANGE] = (
        False
    )
    rouge_rows: Annotated[
        int, "At each evaluation, score an encoder-decoder's output on this many rows.", NOT_NEGATIVE, MAY_CHANGE
    ] = 0
    sample_prompt_tokens: Annotated[
        int, "A sample goes on from this many tokens of a training row.", COUNT, MAY_CHANGE
    ] = 50
    sample_tokens: Annotated[int, "The most tokens in a sample.", NOT_NEGATIVE, MAY_CHANGE] = 250
    reset_state_every: Annotated[
        int, "With data.batching=streams, steps between resets of the carried state.", NOT_NEGATIVE
    ] = 0
    keep: Annotated[int, "Latest checkpoints to keep, beside the best. 0 keeps all.", NOT_NEGATIVE, MAY_CHANGE] = 2
    export: Annotated[Literal["best", "last"], "Which weights go to model/.", MAY_CHANGE] = "best"
    export_dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "source"],
        "Of model/. source is that of model.pretrained. Rounded weights are not those that were scored.",
        MAY_CHANGE,
    ] = "float32"
    max_skipped_steps: Annotated[int, "Stop after this many non-finite gradients in a row.", COUNT, MAY_CHANGE] = 5
    peak_tflops: Annotated[
        float, "One device's peak, for logging FLOPs utilisation. 0 looks it up.", NOT_NEGATIVE, MAY_CHANGE
    ] = 0.0
    profile_at: Annotated[
        int, "Write a profiler trace of five steps, from this one on, to profile/.", NOT_NEGATIVE, MAY_CHANGE
    ] = 0

    def __post_init__(self) -> None:
        require(self.steps or self.epochs, "Set train.steps or train.epochs to more than 0.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    fsdp: Annotated[
        int | bool, "Devices to shard weights and optimiser state over. true means all.", NOT_NEGATIVE, MAY_CHANGE
    ] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], "Where else the metrics go.", MAY_CHANGE] = ()
    project: Annotated[str, "The project that the run is listed under.", MAY_CHANGE] = "jaxlm"
    run_name: Annotated[str, "The run's name there. By default, the workdir's.", MAY_CHANGE] = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    seed: int
    model: ModelChoice
    model_options: dict[str, Any]  # the family's own keys, but for those left to their defaults
    tokenizer: TokenizerConfig
    data: DataConfig
    objective: ObjectiveConfig
    optim: OptimConfig
    train: TrainConfig
    parallel: ParallelConfig
    tracking: TrackingConfig

    def with_intervals(self, steps: int) -> Self:
        """With those that are None chosen for a run of that length."""
        chosen: dict[str, Any] = {}
        for name, usual in USUAL_INTERVALS.items():
            if getattr(self.train, name) is None:
                longer = (usual * digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
                chosen[name] = next(x for x in longer if steps <= x * _MOST_INTERVALS[name])
        if "eval_every" in chosen and self.train.eval_unit == "epochs":
            chosen["eval_every"] = USUAL_INTERVALS["eval_every"]
        return dataclasses.replace(self, train=dataclasses.replace(self.train, **chosen))

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        values["model"] |= values.pop("model_options")
        return values
