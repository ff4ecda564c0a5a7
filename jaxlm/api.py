"""The Python interface: `load`, `fit` and the model that they return."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxlm.data.options import DataConfig
from jaxlm.data.read import in_memory, sources
from jaxlm.data.read import tasks as generated_tasks
from jaxlm.data.read.chats import read_chat
from jaxlm.data.read.columns import Columns
from jaxlm.data.read.tables import column_key
from jaxlm.data.text import chat_format
from jaxlm.data.text.encoding import check_ids
from jaxlm.decoding.chat import ChatGenerator, ChatMemory
from jaxlm.decoding.generate import Generator
from jaxlm.errors import require, suggest
from jaxlm.evaluation import require_lm_eval
from jaxlm.evaluation.dataset import evaluate_source, stretched, usual_length
from jaxlm.evaluation.held_out import RunData
from jaxlm.evaluation.inside import logits_of, look_inside
from jaxlm.evaluation.scoring import encode_pairs, score_ids
from jaxlm.models import Model, family_name
from jaxlm.models.hybrid import HybridConfig
from jaxlm.models.params import Params
from jaxlm.parallel.mesh import compute_dtype
from jaxlm.store.copies import local_model, local_workdir
from jaxlm.store.open_model import open_model
from jaxlm.store.workdir import Workdir
from jaxlm.util import buckets, notices, process, schema
from jaxlm.util.console import log
from jaxlm.util.files import local_path
from jaxlm.util.markers import ADJUSTABLE, marked
from jaxlm.util.memory import require_room
from jaxlm.weights.card import Card
from jaxlm.weights.export import DTYPES, check_destination, export

PathLike = str | os.PathLike[str]


class LanguageModel:
    """A model with its tokenizer and generation defaults."""

    def __init__(self, card: Card, params: Params, origin: PathLike = "") -> None:
        """`origin` is the MODEL that it was loaded from."""
        self._card = card
        self._name = os.fspath(origin)
        self._origin = origin if buckets.is_url(origin) else Path(origin).expanduser().absolute()
        self._chat_memory = ChatMemory()
        self._told = notices.Notices()
        self.model: Model = card.blueprint.build(params)

    def __repr__(self) -> str:
        blueprint = self._card.blueprint
        config = blueprint.config
        facts = [family_name(blueprint.family), f"{blueprint.size:,} parameters"]
        if isinstance(config, HybridConfig):
            facts.append(f"mixers={'+'.join(config.mixers)}")
        facts += [f"{key}={getattr(config, key)}" for key in ("d_model", "n_layers", "vocab_size")]
        facts.append(blueprint.quantized or self.model.product_dtype.name)
        if self._name:
            facts.append(f"from {self._name!r}")
        return f"LanguageModel({', '.join(facts)})"

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A transformers tokenizer."""
        return self._card.tokenizer.to_transformers()

    def logits(self, ids: ArrayLike, decoder_ids: ArrayLike | None = None) -> jax.Array:
        """int [batch, time] -> float32 [batch, time, vocab]. Every id counts: there is no padding.

        An encoder-decoder takes source ids, then decoder ids.
        """
        return logits_of(self._card.blueprint, self._params, *self._inputs(ids, decoder_ids))

    def hidden_states(self, ids: ArrayLike, decoder_ids: ArrayLike | None = None) -> dict[str, jax.Array]:
        """[batch, time, d_model] by name: "embeddings", each block's output, and "final"."""
        return self._inside(ids, decoder_ids, attention=False)

    def attention_maps(self, ids: ArrayLike, decoder_ids: ArrayLike | None = None) -> dict[str, jax.Array]:
        """[batch, heads, queries, keys] by the name of each attention layer, in order."""
        return self._inside(ids, decoder_ids, attention=True)

    def generate(
        self, prompts: Sequence[str] | str, *, show: Callable[[str], None] | None = None, **options: Any
    ) -> list[str]:
        """The new text for each prompt. `show` is given a single result part by part."""
        prompts = _strings(prompts, "Prompts must be strings. For ids, use generate_ids.")
        return Generator(self._card, self._params, options).texts(prompts, show)

    def generate_ids(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
        """As `generate`, from ids to new ids. A final EOS is included."""
        require(all(len(ids) for ids in prompts), "Every prompt needs at least one id.")
        can_slide = not self.model.is_encoder_decoder
        inputs = [self._checked([ids], i, any_length=can_slide)[0] for i, ids in enumerate(prompts)]
        return [ids.tolist() for ids in Generator(self._card, self._params, options).ids(inputs)]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | str,
        *,
        tools: Sequence[Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        show: Callable[[str], None] | None = None,
        **options: Any,
    ) -> str:
        """The assistant's reply to dicts of "role" and "content", or to one string from the user.

        The chat template gets the `tools` and its own options, such as `enable_thinking`. `show`
        and the `options` are those of `generate`. The KV cache of the last call is reused.
        """
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        with self._told:
            chat = read_chat(given, "The chat", tools=tools, template_options=template_options)
            generator = ChatGenerator(self._card, self._params, options, self._chat_memory)
            if not self._card.tokenizer.has_chat_template:
                notices.warn(chat_format.PLAIN_NOTE)
            return generator.reply(chat, show)

    def score(self, prompts: Sequence[str] | str, completions: Sequence[str] | str) -> list[float]:
        """The log-probability of each completion after its prompt, in nats. No EOS is added."""
        prompts = _strings(prompts, "Prompts must be strings.")
        completions = _strings(completions, "Completions must be strings.")
        counts = f"There are {len(prompts)} prompts but {len(completions)} completions."
        require(len(prompts) == len(completions), counts)
        with notices.Notices():
            pairs = encode_pairs(self._card, prompts, completions)
            scores = score_ids(self._card.blueprint, self._params, pairs)
        return [log_probability for log_probability, _ in scores]

    def evaluate(
        self,
        data: PathLike | Any,
        *,
        seq_len: int | None = None,
        target_len: int | None = None,
        batch_size: int | None = None,
        text_column: str = "",
        input_column: str = "",
        target_column: Sequence[str] | str = "",
        prefix: str | None = None,
        subset: str = "",
        split: str = "",
        max_rows: int = 0,
        encoding: str = "",
        token_dtype: str = "auto",
        chat: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        by_position: bool = False,
        predictions: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Scores a source, or rows as `fit` takes them.

        Returns loss, perplexity, bits_per_byte, accuracy, tokens, examples and the model's own
        metrics. An encoder-decoder also writes each target, by the generation `options`, and
        adds rouge1, rouge2, rougeL, rougeLsum and predictions.

        Args:
            target_column: with several, the loss is the first's, and ROUGE takes the best of them.
            split: "validation" of a run's training data is the part that it held out.
            chat: take each pair as an exchange of a chat. By default, as in training.
            template_options: for every chat. They imply `chat`.
            by_position: add loss_by_position, accuracy_by_position and tokens_by_position.
            predictions: add a decoder's too. It writes replies with the generation `options`.
        """
        card, seq2seq = self._card, self.model.is_encoder_decoder
        require(batch_size is None or batch_size > 0, "batch_size must be at least 1.")
        targets = [target_column] if isinstance(target_column, str) else target_column or [""]
        target_column, *references = dict.fromkeys(map(column_key, targets))
        splits = None if isinstance(data, str | os.PathLike) else in_memory.splits_of(data)
        source = os.fspath(data) if splits is None else in_memory.GIVEN_DATA
        is_task = generated_tasks.is_task(source)
        if is_task and seq_len is None:
            seq_len = generated_tasks.parse(source).row_length
        if (by_position or is_task) and seq_len is not None:
            card = stretched(card, seq_len)
        if prefix is not None:
            card = card.with_usage(prefix=prefix)
        pair = card.usage.columns
        if len(pair) == 2 and (input_column or target_column):
            input_column, target_column = input_column or pair[0], target_column or pair[1]
        keys = {
            "train": source,
            "seq_len": usual_length(card) if seq_len is None else seq_len,
            "target_len": card.usage.target_len if target_len is None else target_len,
            "text_column": text_column or "text",
            "input_column": input_column,
            "target_column": target_column,
            "max_rows": max_rows,
            "subset": subset,
            "split": split,
            "encoding": encoding,
            "token_dtype": token_dtype,
            "chat": _uses_template(chat, template_options, card.usage.chat),
        }
        config = schema.build(DataConfig, keys, "data.")
        usual = [text_column] if text_column and not seq2seq else card.usage.columns
        return evaluate_source(
            card,
            self._params,
            config,
            dataclasses.replace(Columns.of(config, seq2seq), usual=tuple(usual), also=tuple(references)),
            run=self._run_data(),
            batch_size=batch_size,
            carry_state=card.usage.carry_state and seq_len is None,
            options=options,
            by_position=by_position,
            with_predictions=predictions,
            splits=splits,
            template_options=template_options,
        )

    def evaluate_tasks(
        self,
        tasks: Sequence[str] | str,
        *,
        include_path: PathLike | None = None,
        num_fewshot: int | None = None,
        max_rows: int = 0,
        seq_len: int | None = None,
        chat: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> dict[str, dict[str, Any]]:
        """Each of lm-eval's tasks, and its metrics. The generation `options` override a task's.

        Args:
            include_path: a folder of your own tasks.
            seq_len: the most tokens that are read at once. By default, the model's positions.
            chat: put each prompt in the chat template. `template_options` imply it.
            think_end_token: only what is written after it is scored. By default "</think>".
        """
        names = [name.strip() for name in schema.convert(tasks, tuple[str, ...], "tasks")]
        require(not self.model.is_encoder_decoder, "Tasks are for decoders, and this is an encoder-decoder.")
        require(seq_len is None or seq_len > 0, "seq_len must be at least 1.")
        require_lm_eval()
        from jaxlm.evaluation.lm_eval import Harness
        from jaxlm.evaluation.tasks import run_tasks

        model = Harness(
            self._card,
            self._params,
            seq_len=seq_len,
            chat=_uses_template(chat, template_options, False),
            template_options=template_options or {},
            think_end_token=think_end_token,
            options=options,
        )
        return run_tasks(
            model,
            [name for name in names if name],
            include_path=None if include_path is None else Path(include_path).expanduser(),
            num_fewshot=num_fewshot,
            max_rows=max_rows,
        )

    def save(self, folder: PathLike, *, for_transformers: bool = False, dtype: str = "float32") -> None:
        """Writes a folder that `load` opens, and transformers too if it has the architecture.

        `for_transformers` folds the tiny transformer's head bias into its other weights, so that
        it opens as GPT-2. `dtype` is "float32", "bfloat16", "float16" or "source", as loaded.
        """
        require(dtype in DTYPES, f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
        check_destination(folder := local_path(folder))
        export(self._card, self._params, folder, for_transformers=for_transformers, dtype=dtype)

    @property
    def _params(self) -> Params:
        return self._card.blueprint.params_from(self.model)

    def _run_data(self) -> RunData | None:
        """Of the run that made this model, if it was loaded from its workdir."""
        workdir = Workdir.of_model(local_model(self._origin)) if self._name else None
        if workdir is None or (record := workdir.record()) is None:
            return None
        seed, objective = record.config["seed"], record.config["objective.name"]
        return RunData(record.data_config, seed, record.fingerprints["validation"], objective)

    def _inside(self, ids: ArrayLike, decoder_ids: ArrayLike | None, attention: bool) -> dict[str, jax.Array]:
        blueprint = self._card.blueprint.with_default_kernels()
        inputs = self._inputs(ids, decoder_ids)
        return dict(look_inside(blueprint, self._params, *inputs, attention=attention))

    def _inputs(self, ids: ArrayLike, decoder_ids: ArrayLike | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The decoder's ids, and any source's."""
        if not self.model.is_encoder_decoder:
            require(decoder_ids is None, "This model has no encoder: call logits(ids).")
            return self._checked(ids), None
        require(decoder_ids is not None, "An encoder-decoder needs logits(source_ids, decoder_ids).")
        source, tokens = self._checked(ids), self._checked(decoder_ids)
        require(len(source) == len(tokens), f"There are {len(source)} source rows but {len(tokens)} decoder rows.")
        return tokens, source

    def _checked(self, ids: Any, first_row: int = 0, any_length: bool = False) -> np.ndarray:
        try:
            array = np.asarray(ids)
        except ValueError:  # rows of unequal length
            array = np.zeros(0)
        is_batch = array.ndim == 2 and array.size and array.dtype.kind in "iu"
        require(is_batch, "ids must be integers of shape [batch, time].")
        for i, row in enumerate(array, first_row):
            check_ids(row, self.model.config.vocab_size, f"Row {i}")
        most, length = self.model.max_positions, array.shape[1]
        fits = any_length or most is None or length <= most
        require(fits, f"There are {length} tokens, but the model has {most} positions.")
        return array.astype(np.int32)


def _uses_template(chat: bool | None, template_options: Mapping[str, Any] | None, default: bool) -> bool:
    require(chat is not False or not template_options, "The template's options have no use with chat=false.")
    return bool(template_options) or (default if chat is None else chat)


def _strings(texts: Sequence[str] | str, refusal: str) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    require(all(isinstance(text, str) for text in texts), refusal)
    return texts


def load(model: PathLike, *, tokenizer: PathLike | None = None, dtype: str = "auto", **options: Any) -> LanguageModel:
    """Opens a workdir or its checkpoint, an export, a PEFT adapter, a Hub id or a PyTorch file.

    Args:
        tokenizer: a Hub id or a folder, for a checkpoint that has none.
        dtype: "float32" or "bfloat16", for holding and multiplying the large weights. "auto" is
            bfloat16 for a checkpoint that is stored so, on an accelerator that has it. "int8"
            holds them in 8 bits.
        options: model options that leave the weights alone, such as `halt_threshold`.
    """
    process.avoid_unwritable_xla_caches()
    known = "auto", "float32", "bfloat16", "bf16", "int8"
    require(dtype in known, f"dtype must be auto, float32, bfloat16 or int8, not {dtype!r}.")
    stored = open_model(os.fspath(model), None if tokenizer is None else os.fspath(tokenizer))
    card = _with_options(stored.card, options)
    if dtype == "int8":
        card = dataclasses.replace(card, blueprint=dataclasses.replace(card.blueprint, quantized=dtype))
        held = compute_dtype("auto")
    else:
        held = "float32" if dtype == "auto" and card.dtype != "bfloat16" else compute_dtype(dtype)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(card.blueprint.held_shapes(held)))
    cure = "Use dtype=bfloat16 or int8, a smaller model or a larger machine."
    require_room(size, f"The weights of {model}", cure)
    return LanguageModel(card, stored.read(card.blueprint, dtype=held), model)


def _with_options(card: Card, options: dict[str, Any]) -> Card:
    config = card.blueprint.config
    adjustable = marked(type(config), ADJUSTABLE)
    for name in options:
        refusal = f"This model has no adjustable option {name}. {suggest(name, adjustable)}"
        require(name in adjustable, refusal)
    config = schema.build(type(config), dataclasses.asdict(config) | options, "model.")
    return dataclasses.replace(card, blueprint=dataclasses.replace(card.blueprint, config=config))


def fit(
    config: Any,
    workdir: PathLike | None = None,
    *,
    text: str | None = None,
    data: Any = None,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = (),
    optimizer: Any = None,
    objective: Any = None,
    stop_after: int | None = None,
    new_data: bool = False,
) -> LanguageModel:
    """Trains, or continues the run in `workdir`, and returns the model that it exports.

    Args:
        config: a ConfigDict, a dict of its sections, or a name or file such as "tiny:quick".
        workdir: a folder, or an s3:// or gs:// URL. By default a new folder under runs/.
        text: a text to train on, in place of the config's data.
        data: rows in its place: strings or dicts, a Dataset, a DataFrame, or a dict of splits.
        callbacks: each gets every line of metrics. True from one saves and pauses the run.
        optimizer: an optax transformation of a flat dict of weights, in place of all of `optim`.
        objective: one of your own, in place of objective.name.
        stop_after: save and pause at this step.
        new_data: let the run in `workdir` go on although its data has changed.
    """
    from jaxlm.config import freeze, load_config
    from jaxlm.reports.html import write_run_report
    from jaxlm.training.hooks import Given
    from jaxlm.training.run import run

    process.avoid_unwritable_xla_caches()
    require(text is None or isinstance(text, str), "text must be one string. Give rows as data=.")
    require(text is None or data is None, "Give text or data, not both.")
    splits = None if data is None else in_memory.splits_of(data)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    overrides = {}
    if text is not None:
        overrides["data.train"] = sources.GIVEN_TEXT
    elif data is not None:
        overrides["data.train"] = in_memory.GIVEN_DATA
    if isinstance(config, str | os.PathLike):
        config = load_config(os.fspath(config))
    if workdir is not None:
        Workdir(local_workdir(buckets.location(workdir))).require_plugins()
    data_keys = config.get("data", {})
    if splits is not None and "validation" not in splits and data_keys.get("validation"):
        # Given data replaces a config's sources, but its validation source is to stay.
        overrides |= {f"data.{x}": y for x, y in data_keys.items() if x.startswith("validation")}
    frozen = freeze(config, overrides)
    path = new_workdir(frozen.model.family) if workdir is None else buckets.location(workdir)
    run(
        frozen,
        path,
        write_report=write_run_report,
        text=text,
        stop_after=stop_after,
        new_data=new_data,
        given=Given(splits, callbacks, optimizer, objective),
    )
    return load(path)


def new_workdir(name: str) -> Path:
    """A path under runs/ that is not in use."""
    is_one_host = jax.process_count() == 1
    require(is_one_host, "Several hosts need a workdir that all of them can reach. Give one.")
    while (path := Path("runs") / f"{name}-{secrets.token_hex(2)}").exists():
        pass
    log.info(f"Workdir: {path}")
    return path
