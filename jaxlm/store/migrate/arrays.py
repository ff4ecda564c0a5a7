"""Finds today's arrays in a checkpoint of any format.

Formats 1 and 2 named the optimiser's arrays by their paths in optax's nested state. The names
alone tell the formats apart, which matters since a resumed run keeps its older checkpoints.
"""

from collections.abc import Collection, Mapping

from jaxlm.errors import UserError

_OPTIMIZER = "optimizer."
_ADAM_BESIDE_MUON = "0.inner_states.adam.inner_state"
# For each optimiser, the path that each of today's slots had.
_OLD_SLOTS = {
    "adamw": {"count": "0.count", "first_moment": "0.mu", "second_moment": "0.nu"},
    "muon": {
        "count": f"{_ADAM_BESIDE_MUON}.count",
        "first_moment": f"{_ADAM_BESIDE_MUON}.mu",
        "second_moment": f"{_ADAM_BESIDE_MUON}.nu",
        "momentum": "0.inner_states.muon.inner_state.0.mu",
    },
    "adafactor": {
        "count": "0.0.count",
        "row_moment": "0.0.v_row",
        "column_moment": "0.0.v_col",
        "second_moment": "0.0.v",
    },
}


def stored_names(
    wanted: Collection[str], stored: Collection[str], optax_paths: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The name in the checkpoint of each wanted array.

    Args:
        wanted: today's names, such as `params.norm.scale` and `optimizer.count`.
        stored: all the names in the checkpoint.
        optax_paths: for a user's optimiser, where each array lies in its own state, as in
            `{"1.norm.scale": "0.nu.norm.scale"}`.
    """
    names = {name: name for name in wanted}
    if optax_paths is not None:
        names |= _of_users_optimizer(optax_paths, stored)
    else:
        names |= _of_shipped_optimizer(wanted, stored)
    for name, stored_name in names.items():
        if stored_name not in stored:
            raise UserError(f"The checkpoint has no array {name}, which the run now needs.")
    return names


def _of_shipped_optimizer(wanted: Collection[str], stored: Collection[str]) -> dict[str, str]:
    names = {}
    for slots in _OLD_SLOTS.values():
        if _OPTIMIZER + slots["count"] not in stored:
            continue
        for name in wanted:
            slot, dot, weight = name.removeprefix(_OPTIMIZER).partition(".")
            if name.startswith(_OPTIMIZER) and slot in slots:
                names[name] = _OPTIMIZER + slots[slot] + dot + weight
    return names


def _of_users_optimizer(paths: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """The checkpoint must hold these arrays and no others, or it is another optimiser's."""
    found = {name for name in stored if name.partition(".")[0] == "optimizer"}
    today = {_OPTIMIZER + name: _OPTIMIZER + name for name in paths}
    # A state that is one bare array has an empty path.
    earlier = {_OPTIMIZER + name: (_OPTIMIZER + path).rstrip(".") for name, path in paths.items()}
    for names in (today, earlier):
        if set(names.values()) == found:
            return names
    raise UserError(
        "The workdir holds a different run: its optimizer had a state of another form. "
        "Undo that, or choose another workdir."
    )
