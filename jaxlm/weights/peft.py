"""Our LoRA adapters in PEFT's terms: its names for layers, and a folder that it opens."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxlm.errors import require
from jaxlm.models.params import TOKEN_TABLES, Params
from jaxlm.util.files import staged_folder, write_json
from jaxlm.weights import checksums, export, folders
from jaxlm.weights.adapter import TOKEN_ROWS
from jaxlm.weights.card import Card
from jaxlm.weights.families import export_layout
from jaxlm.weights.layout import OWN, SAME, Form, Json
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES

_PREFIX = "base_model.model."
_ALL = "all-linear"  # PEFT's word for our default


def chosen_layers(card: Card, targets: Sequence[str]) -> tuple[str, ...] | None:
    """The layers that `targets` name, by whole parts of their names here or in transformers."""
    if not targets or _ALL in targets:
        return None
    theirs = _foreign_modules(card)
    chosen = _named(theirs, targets, "model.lora_targets", "layer")
    return tuple(ours for ours in theirs if ours in chosen)


def named_weights(card: Card, targets: Sequence[str]) -> frozenset[str]:
    """As `chosen_layers`, for any weights."""
    theirs = {ours: name for ours, (name, _) in _table(card).items()} if targets else {}
    return _named(theirs, targets, "model.frozen", "weight")


def _named(theirs: dict[str, str], targets: Sequence[str], key: str, kind: str) -> frozenset[str]:
    names = [*theirs, *theirs.values()]
    layers = names if kind == "layer" else [name.rpartition(".")[0] or name for name in names]
    known = ", ".join(sorted(set(map(_last_part, layers))))
    chosen = set()
    for target in targets:
        part = f".{target}."
        found = {ours for ours in theirs if part in f".{ours}." or part in f".{theirs[ours]}."}
        require(found, f"{key} has {target!r}, which names no {kind}. This model has {known}.")
        chosen |= found
    return frozenset(chosen)


def has_peft_form(card: Card) -> bool:
    return export_layout(card) is not OWN


def export_adapter(
    card: Card, params: Params, folder: Path, base: str, revision: str | None, *, is_rounded: bool = False
) -> None:
    """`base` is a Hub id with its `revision`, or a folder. The card's usage says what it adapts.

    `is_rounded` says that the run held the base in fewer bits than it is stored in.
    """
    blueprint, modules = card.blueprint, _foreign_modules(card)
    adapted = [layer for layer in modules if f"{layer}.adapter.down" in params]
    tensors, options = _trained_rows(card, params)
    for layer in adapted:
        down, up = (np.asarray(params[f"{layer}.adapter.{part}"]) for part in ("down", "up"))
        tensors[f"{_PREFIX}{modules[layer]}.lora_A.weight"] = down.T  # [rank, in]
        tensors[f"{_PREFIX}{modules[layer]}.lora_B.weight"] = up.T  # [out, rank]
    alpha = round(blueprint.lora_scale * blueprint.lora_rank, 9)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if blueprint.family.is_encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": blueprint.lora_rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules([modules[x] for x in adapted], list(modules.values())),
        "fan_in_fan_out": _table(card)[f"{adapted[0]}.kernel"][1] is SAME,
        "inference_mode": True,
        **options,
    }
    with staged_folder(folder) as staged:
        write_json(staged / ADAPTER_CONFIG, config)
        checksums.save_weights(tensors, staged / ADAPTER_FILES[0])
        write_json(staged / folders.ADAPTER_USAGE, card.usage.section())
        if is_rounded and card.usage.run:  # the adapter opens over the base as it is stored
            card = card.with_usage(run=dataclasses.replace(card.usage.run, scores={}))
        export.write_companions(card, staged, folder, config)
        checksums.list_files(staged)


def _trained_rows(card: Card, params: Params) -> tuple[dict[str, np.ndarray], Json]:
    """The tensors that give PEFT the rows that differ from the base's, and its options for them."""
    blueprint, plain = card.blueprint, card.blueprint.without_adapters()
    assert card.usage.adapts is not None
    new = range(card.usage.adapts.options["vocab_size"], blueprint.config.vocab_size)
    ids = sorted({*blueprint.lora_rows, *new})
    if not ids:
        return {}, {}
    params = dict(params)
    params |= {name: blueprint.take_merged(params, name) for name in TOKEN_TABLES.keys() & params.keys()}
    layout, is_tied = export_layout(card), blueprint.config.tie_head
    names = layout.token_tables(blueprint.config)
    exported = {layout.respelt(name): x for name, x in layout.export(plain, params).items()}
    tables = {name: x for name, x in exported.items() if name in names}
    # PEFT ties rows by the config alone, and misses an encoder-decoder's copies. Those go whole.
    if layout.copies or card.foreign.get("tie_word_embeddings", is_tied) != is_tied:
        # Resizing ties Flan-T5's head in transformers, so an untied one asks for a copy of its own.
        options = {} if is_tied else {"modules_to_save": ["lm_head"]}
        return {_PREFIX + name: x for name, x in tables.items()}, options
    rows = {name.removesuffix(".weight"): x[ids] for name, x in tables.items()}
    tensors = {f"{_PREFIX}{name}.{TOKEN_ROWS}": x for name, x in rows.items()}
    return tensors, {"trainable_token_indices": dict.fromkeys(rows, ids)}


def _table(card: Card) -> dict[str, tuple[str, Form]]:
    return export_layout(card).table(card.blueprint.without_adapters())


def _foreign_modules(card: Card) -> dict[str, str]:
    """Each layer that can take an adapter, and its name in an export."""
    table = _table(card)
    return {
        layer: table[f"{layer}.kernel"][0].rpartition(".")[0]
        for layer in card.blueprint.without_adapters().adaptable_layers
    }


def _target_modules(adapted: list[str], every: list[str]) -> list[str]:
    """PEFT matches the ends of names. Their last parts will do, unless other layers share them."""
    endings = sorted(set(map(_last_part, adapted)))
    matched = [name for name in every if _last_part(name) in endings]
    return endings if matched == adapted else adapted


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
