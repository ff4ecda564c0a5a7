"""Works out a run's model, data and steps from its config.

Bad input is found here, before anything is compiled or the workdir is touched.
"""

import dataclasses
import math
import secrets
from typing import Any

import jax

from jaxlm import plugins
from jaxlm.data.batch import Batch, collate
from jaxlm.data.pipeline import TrainingData
from jaxlm.data.splits import DataSplits
from jaxlm.data.text import chat_format
from jaxlm.data.text.tokenizer import Tokenizer, UnknownCharacter
from jaxlm.errors import UserError, require
from jaxlm.models import FAMILIES
from jaxlm.models.params import Blueprint
from jaxlm.objectives.base import Objective, score
from jaxlm.objectives.match_attention import MatchAttention
from jaxlm.objectives.own import Own
from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.store.open_model import open_model
from jaxlm.store.record import ModelRecord, Recipe, RunRecord
from jaxlm.store.workdir import Workdir
from jaxlm.training import flops, make_card
from jaxlm.training.hooks import NOTHING, Given
from jaxlm.training.lora_rows import rows_to_train
from jaxlm.training.make_objective import Aim, Teacher, find_teacher, make_aim, with_teacher
from jaxlm.training.options import RunConfig
from jaxlm.training.resume import EarlierRun, recorded_keys
from jaxlm.training.unused_keys import unused_keys
from jaxlm.util.markers import KERNEL, marked
from jaxlm.weights.card import Card
from jaxlm.weights.load import Stored


@dataclasses.dataclass
class Plan:
    config: RunConfig
    card: Card
    data: TrainingData
    steps: int
    pretrained: Stored | None  # None also when the workdir already knows the model
    given: Given
    aim: Aim
    teacher: Teacher | None  # objective.teacher
    record: RunRecord  # for config.json
    earlier: EarlierRun | None  # the run that is resumed

    @property
    def eval_every(self) -> int:
        train = self.config.train
        steps_in_unit = 1 if train.eval_unit == "steps" else self.data.steps_per_epoch
        return (train.eval_every or 0) * (steps_in_unit or 0)

    @property
    def objective(self) -> Objective:
        return self.aim.objective

    @property
    def has_base(self) -> bool:
        """Whether it adapts model.pretrained, whose frozen weights checkpoints then leave out."""
        return bool(self.config.model.lora_rank and self.config.model.pretrained)

    def frozen_dtype(self, compute_dtype: str) -> str:
        """Of those not quantised. bfloat16 loses nothing if they came so and are computed so."""
        if (asked := self.config.model.frozen_dtype) in ("float32", "bfloat16"):
            return asked
        stored = [] if self.teacher is None else [self.teacher.card.dtype]
        if self.config.model.lora_rank or self.aim.needs_starting_model:
            stored.append(self.card.dtype)
        return "bfloat16" if set(stored) == {compute_dtype} == {"bfloat16"} else "float32"

    def step_flops(self, batch: Batch) -> int:
        """With the second model's forward pass, if there is one."""
        blueprint = self.card.blueprint
        if isinstance(self.objective, MatchAttention):
            return flops.gradient_flops(self.objective, blueprint, batch)
        second = blueprint.without_adapters() if self.aim.needs_starting_model else blueprint.teacher
        own = flops.step_flops(blueprint.student, batch)
        return own if second is None else own + flops.forward_flops(second, batch)


def make_plan(
    config: RunConfig,
    workdir: Workdir | None = None,
    text: str | None = None,
    mesh: Mesh | None = None,
    given: Given = NOTHING,
    *,
    recipe: Recipe | None = None,
    new_data: bool = False,
    is_dry_run: bool = False,
) -> Plan:
    """`text` stands in for data.train. A run in `workdir` gives the model, and must match."""
    aim, mesh = make_aim(config, given.objective), mesh or Mesh()
    earlier = None
    if workdir is not None and (then := workdir.record()) and workdir.has_progress:
        earlier = EarlierRun(workdir, then, config, new_data)
        config = earlier.config
        # The workdir's model and tokenizer are about to be taken on trust, and another objective
        # may fail on the run's data with a less telling error.
        earlier.require_same_keys(recorded_keys(config) | aim.keys)
        plugins.warn_of_changes(then.objective_code, aim.code, workdir.path)
    teacher = find_teacher(config, earlier, is_dry_run)
    card, splits, pretrained = _plan_model(config, earlier, text, given, aim, teacher, is_dry_run)
    if earlier is not None:
        earlier.require_same_keys(recorded_keys(config, card) | aim.keys)

    data = _plan_data(config, earlier, card, splits, aim)
    if data.has_chats:
        if not card.tokenizer.has_chat_template:
            splits.notices.remarks.append(f"{chat_format.PLAIN_NOTE} It is saved with the model.")
        card = make_card.for_chat(card)
    is_on_new_data = earlier is not None and earlier.is_on_new_data(data)
    rows = () if earlier is None else earlier.record.lora_rows
    if config.model.lora_rank and (earlier is None or is_on_new_data):
        base = pretrained if earlier is None else earlier.base()
        rows = rows_to_train(base, card, data, config.tokenizer.special_tokens, rows)
    adapts_stock = earlier is None or earlier.record.adapts_stock_layers
    card = make_card.with_adapters(config, card, rows, adapts_stock)
    card = with_teacher(config, aim, card, teacher)
    has_own_optimizer = given.optimizer is not None
    card = make_card.with_frozen(config, card, mesh.platform, is_dry_run, has_own_optimizer)
    steps = _plan_steps(config, data)
    config = config.with_intervals(steps)
    record = RunRecord(
        run_id=secrets.token_hex(8),
        recipe=recipe,
        config=recorded_keys(config, card) | aim.keys,
        model=ModelRecord.of(card),
        total_steps=steps,
        parameters=card.blueprint.size,
        fingerprints=data.fingerprints,
        revisions=splits.revisions,
        optimizer=given.optimizer_record(card.blueprint),
        teacher_model=teacher and ModelRecord.of(teacher.card),
        objective_code=aim.code,
        lora_rows=rows,
        adapts_stock_layers=adapts_stock,
    )
    if earlier is not None:
        record = earlier.continued(record, is_on_new_data)
    if record.file_hashes is None:
        record = dataclasses.replace(record, file_hashes=data.file_hashes())

    require(
        card.blueprint.abstract.is_recurrent or not config.train.chunk_len,
        "train.chunk_len needs a model with no attention, whose state has a fixed size. "
        "With attention, model.remat=true saves memory.",
    )
    _trace_once(card.blueprint, aim.objective, data, config.train.precision, mesh)
    is_encoder_decoder = card.blueprint.family.is_encoder_decoder
    require(is_encoder_decoder or not config.train.rouge_rows, "train.rouge_rows needs an encoder-decoder.")
    require(data.validation or not config.train.patience, "train.patience needs validation data.")
    splits.notices.remarks += unused_keys(config, card, data, has_own_optimizer=has_own_optimizer)
    return Plan(config, card, data, steps, pretrained, given, aim, teacher, record, earlier)


def _plan_model(
    config: RunConfig,
    earlier: EarlierRun | None,
    text: str | None,
    given: Given,
    aim: Aim,
    teacher: Teacher | None,
    is_dry_run: bool,
) -> tuple[Card, DataSplits, Stored | None]:
    """The family decides how the data is read, and the data may decide the tokenizer."""
    card = None if earlier is None else earlier.card()
    pretrained = None
    if card is None and config.model.pretrained:
        pretrained = open_model(config.model.pretrained, config.tokenizer.name, needs_weights=not is_dry_run)
        card = pretrained.card
    family = FAMILIES[config.model.family] if card is None else card.blueprint.family
    splits = DataSplits(
        config.data,
        config.seed,
        pairs_only=family.is_encoder_decoder,
        has_sides=aim.reads_preferences,
        text=text,
        revisions=None if earlier is None else earlier.record.revisions,
        given=given.splits,
    )

    if pretrained is not None:
        card = make_card.from_pretrained(config, pretrained.card)
        tokenizer = splits.grown(splits.with_eos(_tokenizer_of(card, config)))
        card = make_card.with_tokenizer(card, tokenizer)
        card = make_card.stretched(config, card, splits.notices.remarks)
    elif earlier is not None and card is not None:
        if config.model.pretrained:
            card = make_card.from_pretrained(config, card)
        else:
            card = make_card.from_scratch(config, card.tokenizer, card)
        if earlier.allows_new_data:
            card = make_card.with_tokenizer(card, splits.grown(card.tokenizer))
    elif teacher is not None:
        card = make_card.from_scratch(config, _tokenizer_of(teacher.card, config), teacher.card)
    else:
        card = make_card.from_scratch(config, splits.make_tokenizer(config.tokenizer))
    bos = earlier is None or earlier.record.model.usage.bos
    return make_card.with_usage(config, card, bos=bos, may_carry=aim.carries_state), splits, pretrained


def _tokenizer_of(card: Card, config: RunConfig) -> Tokenizer:
    """Another model's, with this run's special tokens and chat template."""
    tokenizer = card.tokenizer.with_special_tokens(config.tokenizer.special_tokens)
    return chat_format.with_template_file(tokenizer, config.tokenizer.chat_template)


def _plan_data(config: RunConfig, earlier: EarlierRun | None, card: Card, splits: DataSplits, aim: Aim) -> TrainingData:
    model = card.blueprint.abstract
    try:
        return TrainingData(
            splits,
            card.tokenizer,
            card.training_limits(config.data),
            (config.train.accumulation_steps, config.train.batch_size),
            can_pack=model.is_causal,
            can_carry=model.is_recurrent,
            may_carry=aim.carries_state,
        )
    except UnknownCharacter as error:
        if earlier is None:
            raise
        raise earlier.refusal(f"the data has changed. {str(error).rstrip('.')}", offers_new_data=True) from error


def _plan_steps(config: RunConfig, data: TrainingData) -> int:
    train = config.train
    counts_epochs = not train.steps or train.eval_unit == "epochs"
    require(
        data.steps_per_epoch or not counts_epochs,
        "A mixture has no epochs: its sources repeat. Set train.steps.",
    )
    return train.steps or math.ceil((train.epochs or 0) * (data.steps_per_epoch or 0))


def _trace_once(
    blueprint: Blueprint,
    objective: Objective,
    data: TrainingData,
    precision: str,
    mesh: Mesh,
) -> None:
    """Finds the faults of a user's objective, or of a kernel that was named and may not suit."""
    if blueprint == blueprint.with_default_kernels() and not isinstance(objective, Own):
        return
    batch = collate([], (1,), data.shape)
    dtype = compute_dtype(precision, mesh.device)

    def trace(params: Any) -> Any:
        return score(objective, blueprint, params, batch, dtype, key=jax.random.key(0))

    try:
        with mesh.tracing():
            jax.eval_shape(trace, blueprint.shapes)
    except KernelUnavailable as error:
        options = blueprint.config
        named = [key for key in marked(type(options), KERNEL) if getattr(options, key) != "auto"]
        cure = " or ".join(f"model.{key}=auto" for key in named)
        raise UserError(f"{error} Set {cure}.") from error
