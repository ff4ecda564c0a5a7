"""Works out a run's model, data and steps from its config.

Bad input is found here, before anything is compiled or the workdir is touched.
"""

import dataclasses
import json
import math
import secrets
from typing import Any

import jax

from jaxlm import plugins
from jaxlm.data.batch import Batch, collate
from jaxlm.data.pipeline import TrainingData
from jaxlm.data.splits import DataSplits
from jaxlm.data.text import chat_format
from jaxlm.data.text.tokenizer import UnknownCharacter
from jaxlm.errors import UserError, require
from jaxlm.models import FAMILIES, family_name
from jaxlm.models.params import Blueprint
from jaxlm.objectives.base import Objective, score
from jaxlm.objectives.match_attention import MatchAttention
from jaxlm.objectives.own import Own
from jaxlm.ops.kernels import KernelUnavailable
from jaxlm.parallel.mesh import Mesh, compute_dtype
from jaxlm.store.open_model import open_model
from jaxlm.store.record import ModelRecord, Recipe, Reference, RunRecord, by_dotted_key
from jaxlm.store.workdir import Workdir
from jaxlm.training import flops, make_card
from jaxlm.training.hooks import NOTHING, Given
from jaxlm.training.lora_rows import rows_to_train
from jaxlm.training.make_objective import Aim, Teacher, find_teacher, make_aim, with_teacher
from jaxlm.training.options import RunConfig
from jaxlm.training.resume import EarlierRun
from jaxlm.training.unused_keys import unused_keys
from jaxlm.util.console import log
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
        if train.eval_unit == "steps":
            return train.eval_every
        return train.eval_every * (self.data.steps_per_epoch or 0)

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

    def record_at_start(
        self, *, kernels: dict[str, Any] | None, base: Reference | None, teacher: Reference | None, is_finished: bool
    ) -> RunRecord:
        """With what only compiling the step and reading the base can tell."""
        record = dataclasses.replace(self.record, kernels=kernels or self.record.kernels, base=base, teacher=teacher)
        if is_finished and self.earlier is not None:
            # Its record is of the code that trained it, whatever that has since become.
            then = self.earlier.record
            return dataclasses.replace(record, model=then.model, optimizer=then.optimizer)
        return record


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
    aim = make_aim(config, given.objective)
    earlier = EarlierRun.find(workdir, new_data)
    if earlier is not None:
        config = earlier.as_begun(config)
        # First, since another objective may fail on the run's data with a less telling error.
        earlier.require_same_keys(config, _as_stored(config.to_json()) | aim.keys, only="objective.")
        plugins.warn_of_changes(earlier.record.objective_code, aim.code, earlier.workdir.path)
    teacher = find_teacher(config, earlier, is_dry_run)
    card, splits, pretrained = _plan_model(config, earlier, text, given, aim, teacher, is_dry_run)
    values = _values(config, card) | aim.keys
    if earlier is not None:
        earlier.require_same_keys(config, values)

    data = _plan_data(config, earlier, card, splits, aim)
    if data.has_chats:
        if not card.tokenizer.has_chat_template:
            splits.notices.remarks.append(f"{chat_format.PLAIN_NOTE} It is saved with the model.")
        card = make_card.for_chat(card)
    is_on_new_data = earlier is not None and earlier.is_on_new_data(config, values, data)
    rows = () if earlier is None else earlier.record.lora_rows
    if config.model.lora_rank and (earlier is None or is_on_new_data):
        base = pretrained if earlier is None else earlier.base(config)
        rows = rows_to_train(base, card, data, config.tokenizer.special_tokens, rows)
    adapts_stock = earlier is None or earlier.record.adapts_stock_layers
    card = make_card.with_adapters(config, card, rows, adapts_stock)
    platform = jax.default_backend() if mesh is None else mesh.platform
    card = make_card.with_frozen(config, with_teacher(config, aim, card, teacher), platform, is_dry_run)
    steps = _plan_steps(config, data)
    config = config.with_intervals(steps)
    values |= {key: x for key, x in _as_stored(config.to_json()).items() if key.startswith("train.")}
    record = RunRecord(
        run_id=secrets.token_hex(8),
        recipe=recipe,
        config=values,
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
        earlier.require_same_optimizer(record.optimizer)
        record = _continued(record, earlier.record, is_on_new_data)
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
    has_own_optimizer = given.optimizer is not None
    splits.notices.remarks += unused_keys(config, card, data, has_own_optimizer=has_own_optimizer)
    return Plan(config, card, data, record.total_steps, pretrained, given, aim, teacher, record, earlier)


def _continued(now: RunRecord, then: RunRecord, is_on_new_data: bool) -> RunRecord:
    """Each checkpoint notes its edition of the data, so a kill cannot lose or repeat the change."""
    data_edition = then.data_edition
    if is_on_new_data:
        log.info("The run goes on with new data, from its start. Its best loss starts afresh.")
        data_edition += 1
    return dataclasses.replace(
        now,
        run_id=then.run_id,
        recipe=now.recipe or then.recipe,
        base=then.base,
        teacher=then.teacher,
        kernels=then.kernels,
        data_edition=data_edition,
        file_hashes=None if is_on_new_data else then.file_hashes,
        migrated_from=then.migrated_from,
    )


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
    card = None if earlier is None else _card_of_run(config, earlier)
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

    if card is None and teacher is not None:
        tokenizer = teacher.card.tokenizer.with_special_tokens(config.tokenizer.special_tokens)
        tokenizer = chat_format.with_template_file(tokenizer, config.tokenizer.chat_template)
        card = make_card.from_scratch(config, tokenizer, _start_of(teacher.card))
    elif card is None:
        card = make_card.from_scratch(config, splits.make_tokenizer(config.tokenizer))
    elif pretrained is not None:
        tokenizer = card.tokenizer.with_special_tokens(config.tokenizer.special_tokens)
        tokenizer = chat_format.with_template_file(tokenizer, config.tokenizer.chat_template)
        tokenizer = splits.grown(splits.with_eos(tokenizer))
        card = make_card.with_tokenizer(make_card.from_pretrained(config, card), tokenizer)
        card = make_card.stretched(config, card, splits.notices.remarks)
    elif earlier is not None and earlier.allows_new_data:
        card = make_card.with_tokenizer(card, splits.grown(card.tokenizer))
    bos = earlier is None or earlier.record.model.usage.bos
    return make_card.with_usage(config, card, bos=bos, may_carry=aim.carries_state), splits, pretrained


def _card_of_run(config: RunConfig, earlier: EarlierRun) -> Card | None:
    """From the workdir, so that resuming needs neither the Hub nor the training of a tokenizer."""
    workdir = earlier.workdir
    if not workdir.has_tokenizer:
        log.warning(f"{workdir.tokenizer} is missing or damaged, and is made again.")
        return None
    # The model and tokenizer are about to be taken on trust, so first check what decides them.
    values = config.to_json()
    del values["objective"]
    deciding = ["pretrained"] if config.model.pretrained else ["pretrained", "family"]
    values["model"] = {key: values["model"][key] for key in deciding}
    earlier.require_same_keys(config, _as_stored(values))

    card = earlier.record.model.card(earlier.tokenizer(), workdir.path)
    earlier.require_same_template(config, card.tokenizer)
    if config.model.pretrained:
        return make_card.from_pretrained(config, card)
    return make_card.from_scratch(config, card.tokenizer, _start_of(card))


def _start_of(card: Card) -> int | None:
    return getattr(card.blueprint.config, "start_id", None)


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
    mesh: Mesh | None,
) -> None:
    """Finds the faults of a user's objective, or of a kernel that was named and may not suit."""
    if blueprint == blueprint.with_default_kernels() and not isinstance(objective, Own):
        return
    mesh = mesh or Mesh()
    batch = collate([], (1,), data.shape)
    dtype = compute_dtype(precision, mesh.device)

    def trace(params: Any) -> Any:
        return score(objective, blueprint, params, batch, dtype, key=jax.random.key(0))

    try:
        with jax.sharding.use_abstract_mesh(mesh.grid.abstract_mesh):
            jax.eval_shape(trace, blueprint.shapes)
    except KernelUnavailable as error:
        options = blueprint.config
        named = [key for key in marked(type(options), KERNEL) if getattr(options, key) != "auto"]
        cure = " or ".join(f"model.{key}=auto" for key in named)
        raise UserError(f"{error} Set {cure}.") from error


def _values(config: RunConfig, card: Card) -> dict[str, Any]:
    """Every key, with the family and the sizes that are really used."""
    values = config.to_json()
    values["model"] = dataclasses.asdict(config.model)
    values["model"]["family"] = family_name(card.blueprint.family)
    values["model"] |= dataclasses.asdict(card.blueprint.config)
    return _as_stored(values)


def _as_stored(sections: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, and with lists for tuples, as a record that has been read has them."""
    return by_dotted_key(json.loads(json.dumps(sections)))
