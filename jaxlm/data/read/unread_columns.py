"""What is said of a column that has content and is not read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.errors import UserError, require
from jaxlm.util import notices

_OF_THE_TEXT = re.compile(r"input|instruction|context|documents|reasoning(_content)?|thinking|(image|video|audio)s?")
_MEANT_FOR_TRAINING = re.compile(
    rf"(?!special_tokens).*masks?|seq_lengths|system|history|tools|role|{_OF_THE_TEXT.pattern}"
)
_PROMPTS = ("conversations", "messages", "prompt", "question", "instruction", "input")
_LABELS = ("label", "kto_tag")  # of KTO's rows: whether the reply is a good one
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable")


def has_content(cell: Any) -> bool:
    return cell not in (None, "", "[]", [], {})


def note(column: str, key: str, source: str, is_listed: bool) -> None:
    if _MEANT_FOR_TRAINING.fullmatch(key):
        cure = "Join it to one that is."
        if "mask" in key:
            cure = "A loss mask is read beside input_ids, as loss_mask."
        notices.warn(f"The column {column!r} of {source} is not used. {cure}")
    elif not is_listed:
        notices.remark(f"Not read from some rows of {source}: the column {column!r}")


def refuse_preferences(cells: Mapping[str, Any], read: Sequence[str], where: str) -> None:
    """Unless the columns that are `read` include one of the two replies, or a copy of it."""
    names = sorted(x for x in cells if re.fullmatch(r"(chosen|rejected)(_response)?", x))
    replies = [cells[name] for name in names if has_content(cells[name])]
    if not replies or names[0].startswith("rejected") or any(cells[x] in replies for x in read):
        return
    keys = f"data.text_column={names[0]}"
    if prompt := next((name for name in _PROMPTS if cells.get(name)), None):
        keys = f"data.input_column={prompt} and data.target_column={names[0]}"
    problem = "holds a preference between two replies, which next-token training cannot learn"
    raise UserError(f"{where} {problem}. Use objective.name=dpo. To train on the chosen replies alone, set {keys}.")


def refuse_bad_label(name: str, cell: Any, where: str) -> None:
    require(
        name not in _LABELS or str(cell).strip().lower() not in _BAD,
        f"{where}: {name!r} is {cell!r}, and training would teach a reply that is labelled bad. "
        "Rename the column to 'weight', whose 0 or false leaves a row out of the loss. "
        "If it means something else, give it any other name.",
    )


def refuse_part_of_text(name: str, where: str) -> None:
    require(
        not _OF_THE_TEXT.fullmatch(name),
        f"{where}: the example would lack the column {name!r}. Join it to one that is read. "
        "To leave it out, name those to read: text_column, or input_column and target_column.",
    )
