"""What is said of a column that has content and is not read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm.errors import UserError, require
from jaxlm.util import notices

_MEANT_FOR_TRAINING = re.compile(
    r"(?!special_tokens).*masks?|seq_lengths|input|instruction|context|system|history|tools|role"
    r"|reasoning(_content)?|thinking|documents|(image|video|audio)s?"
)
_PROMPTS = ("conversations", "messages", "prompt", "question", "instruction", "input")
_LABELS = ("label", "kto_tag")  # of KTO's rows: whether the reply is a good one
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable")


def has_content(cell: Any) -> bool:
    return cell not in (None, "", "[]", [], {})


def note_unread(column: str, key: str, source: str, is_listed: bool) -> None:
    if _MEANT_FOR_TRAINING.fullmatch(key):
        cure = "Join it to one that is."
        if "mask" in key:
            cure = "A loss mask is read beside input_ids, as loss_mask."
        notices.warn(f"The column {column!r} of {source} is not used. {cure}")
    elif not is_listed:
        notices.remark(f"Not read from some rows of {source}: the column {column!r}")


def refuse_preferences(cells: Mapping[str, Any], read: Sequence[str], where: str) -> None:
    """Unless the columns that are `read` include one of the two replies, or a copy of it."""
    names = [name for name in cells if re.fullmatch(r"(\w+_)?(chosen|rejected)(_response)?", name)]
    replies = {name: cells[name] for name in names if cells[name] and isinstance(cells[name], str | list | dict)}
    chosen = next((name for name in sorted(replies, key=len) if "chosen" in name), None)
    if chosen is None or any(cells[name] in replies.values() for name in read):
        return
    keys = f"data.text_column={chosen}"
    if prompt := next((name for name in _PROMPTS if cells.get(name)), None):
        keys = f"data.input_column={prompt} and data.target_column={chosen}"
    problem = "holds a preference between two replies, which next-token training cannot learn"
    raise UserError(f"{where} {problem}. To train on the chosen replies alone, set {keys}.")


def refuse_unread(unread: Mapping[str, Any], of_chats: Sequence[str], of_prompt: Sequence[str], where: str) -> None:
    """For a chat or a pair, which these columns would give another meaning."""
    for name, cell in unread.items():
        require(
            name not in _LABELS or str(cell).strip().lower() not in _BAD,
            f"{where}: {name!r} is {cell!r}, and training would teach a reply that is labelled bad. "
            "Rename the column to 'weight', whose 0 or false leaves a row out of the loss. "
            "If it means something else, give it any other name.",
        )
        require(name not in of_chats, f"{where}: only a chat can use the column {name!r}. Set data.chat=True.")
        require(
            name not in of_prompt,
            f"{where}: the prompt would lack the column {name!r}. Join it to the prompt, "
            "or choose the two columns to read with input_column and target_column.",
        )
