"""An export's README.md, its model card: what it is, how it was trained, and how to run it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from jaxlm.models import family_name
from jaxlm.util.files import write_text
from jaxlm.weights.card import NATIVE, Card, TrainingSummary
from jaxlm.weights.families import export_type, has_modeling_file

_SEAL = "<!-- jaxlm keeps this card up to date until you edit it. {:08x} -->\n"
_SCORES = ("loss", "perplexity", "bits_per_byte", "accuracy", "preference_accuracy", "rouge1", "rouge2", "rougeL")


def text_for(card: Card, adapter: dict[str, Any] | None = None) -> str:
    """`adapter` is PEFT's config."""
    usage, blueprint = card.usage, card.blueprint.without_adapters()
    library = "jaxlm" if export_type(card) == NATIVE and not has_modeling_file(card) else "transformers"
    lines = ["---", f"library_name: {'peft' if adapter else library}"]
    if usage.base_model:
        lines.append(f"base_model: {usage.base_model}")
    lines += ["tags: [jaxlm]", "---", ""]
    kind = "LoRA adapter for a" if adapter else "A"
    lines.append(f"{kind} {family_name(blueprint.family)} model with {blueprint.size:,} parameters.")
    if usage.base_model:
        lines.append(f"It starts from {_code(usage.base_model)}, whose licence applies to it.")
    elif usage.run and usage.run.base:
        base = _code(usage.run.base)
        lines.append(f"It starts from the local model {base}, whose licence applies to it.")
    if library == "jaxlm":
        lines.append("It needs jaxlm: transformers does not have its architecture.")
    if usage.prefix:
        lines.append(f"Its prompts begin with {_code(usage.prefix)}, which jaxlm adds for you.")
    for name, record in usage.plugins.items():
        file = _code(record["file"] or "code")
        lines.append(f"It needs the plugin {file} that registers `{name}`: import that first.")
    lines += ["", "## Use", "", "```python", *_snippet(card), "```"]
    if library == "transformers":
        lines += ["", "```python", *_transformers_snippet(card, adapter), "```"]
    if usage.run:
        lines += _training(usage.run)
    text = "\n".join([*lines, "", ""])
    return text + _SEAL.format(zlib.crc32(text.encode()))


def is_edited(path: Path) -> bool:
    if not path.exists():
        return False
    content = path.read_bytes()
    text = content[: -len(_SEAL.format(0))]
    return content != text + _SEAL.format(zlib.crc32(text)).encode()


def mend(path: Path, text: str) -> None:
    """Rewrites it if it is missing, has zeros or ends in mid-line. Anything else is an edit."""
    found = path.read_bytes() if path.exists() else b""
    is_cut_off = text.encode().startswith(found) and not found.endswith(b"\n")
    if is_cut_off or b"\0\0\0\0" in found:  # UTF-16 has shorter runs of zeros
        write_text(path, text)


def _snippet(card: Card) -> list[str]:
    chats = card.tokenizer.has_chat_template
    prompt = _prompt(card, "Hello" if chats else "Once upon a time")
    lines = ["import jaxlm", "", 'folder = "."  # this folder, or its id on the Hub']
    if chats:
        lines.append(f"messages = {json.dumps([{'role': 'user', 'content': prompt}], ensure_ascii=False)}")
        lines.append("print(jaxlm.load(folder).chat(messages, max_new_tokens=20))")
    else:
        lines.append(f"print(jaxlm.load(folder).generate([{json.dumps(prompt, ensure_ascii=False)}])[0])")
    return lines


def _transformers_snippet(card: Card, adapter: dict[str, Any] | None) -> list[str]:
    task = "Seq2SeqLM" if card.blueprint.family.is_encoder_decoder else "CausalLM"
    opener = f"transformers.AutoModelFor{task}.from_pretrained"
    lines = ["import transformers", "", 'folder = "."']
    source = "folder, trust_remote_code=True" if has_modeling_file(card) else "folder"
    lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained({source})")
    if adapter is None:
        return [*lines, f"model = {opener}({source})"]
    lines.append(f"base = {json.dumps(adapter['base_model_name_or_path'], ensure_ascii=False)}")
    revision = f', revision="{adapter["revision"]}"' if adapter["revision"] else ""
    lines.append(f'model = {opener}(base{revision}, dtype="float32")')
    size = card.blueprint.config.vocab_size
    if card.usage.adapts and card.usage.adapts.options["vocab_size"] < size:
        lines.append(f"model.resize_token_embeddings({size})")
    return ["import peft", *lines, "model = peft.PeftModel.from_pretrained(model, folder)"]


def _prompt(card: Card, wanted: str) -> str:
    """One that a trained tokenizer has the characters for."""
    tokenizer = card.tokenizer
    if tokenizer.without_unseen(wanted) == wanted:
        return wanted
    return tokenizer.decode(range(tokenizer.size))[-1:]


def _training(run: TrainingSummary) -> list[str]:
    lines = ["", "## Training", "", f"Trained with jaxlm for {run.step:,} steps.", ""]
    for use, sources in run.data.items():
        if sources:
            lines.append(f"- {use.capitalize()} data: {', '.join(map(_code, sources))}")
    lines += ["", "| setting | value |", "|---|---|"]
    lines += [f"| `{key}` | {value} |" for key, value in run.settings.items()]
    rows = run.scores.values()
    names = [name for name in _SCORES if any(row.get(name) is not None for row in rows)]
    if names:
        lines += ["", "## Scores on the validation data", "", f"| step | {' | '.join(names)} |"]
        lines.append("|---" * (len(names) + 1) + "|")
        for step, row in run.scores.items():
            cells = ["" if row.get(name) is None else f"{row[name]:.4f}" for name in names]
            lines.append(f"| {step} | {' | '.join(cells)} |")
    elif run.data["validation"]:
        lines += ["", "These weights have no scores: they are not exactly those that the run validated."]
    return lines


def _code(text: str) -> str:
    """A user's text, which Markdown must show as it is."""
    text = " ".join(text.splitlines()).encode(errors="replace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if len(fence) == 1 else f"{fence} {text} {fence}"
