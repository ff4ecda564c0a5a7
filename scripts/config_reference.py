"""Prints docs/config.md, which is made from the options' own definitions."""

from collections.abc import Mapping

from jaxlm.config import SECTIONS, keys
from jaxlm.data.options import Ingredient
from jaxlm.decoding.options import GenerationOptions
from jaxlm.models import FAMILIES
from jaxlm.models.hybridized import HybridTransformerConfig
from jaxlm.models.rotary_options import RotaryConfig
from jaxlm.util import schema
from jaxlm.util.markers import ADJUSTABLE, MAY_CHANGE, Mark, marked

MODEL = "model."
INTRODUCTION = """# Config reference

<!-- Made by `python scripts/config_reference.py > docs/config.md`. Edit that, or the options' definitions. -->

A config is a Python file with `get_config()` or `get_config(variant)`. Start from `jaxlm.default_config(family)` or
copy one from `configs/`. The defaults below are those before a config file changes them.

Set any key with `--config.KEY=VALUE`. A list is `a,b`, JSON or a Python literal, and `None` clears a key that may be
None. Setting `data.train` replaces the recipe's mixture and validation source too. Setting `train.epochs` alone
replaces the recipe's `train.steps`.

With `model.pretrained`, the checkpoint decides the family, sizes and tokenizer. Only the options that each family
lists as adjustable then apply, and None keeps the checkpoint's value. `evaluate`, `generate`, `chat` and
`convert` take the same ones as `--model.KEY=VALUE`. A run can also raise a rotary model's `max_positions`.
"""


def table(title: str, options: Mapping[str, schema.Option], note: str = "") -> str:
    lines = [f"## {title}", ""]
    if note:
        lines += [note, ""]
    lines += ["| key | takes | default | meaning |", "|---|---|---|---|"]
    for key, option in options.items():
        takes = ", ".join(filter(None, [schema.describe(option.kind), str(option.range)]))
        lines.append(f"| `{key}` | {takes} | `{option.default!r}` | {option.help} |")
    return "\n".join([*lines, ""])


def names_with(cls: type, mark: Mark, label: str) -> str:
    names = ", ".join(f"`{name}`" for name in marked(cls, mark))
    return f"{label}: {names}." if names else ""


def resumable(cls: type) -> str:
    return names_with(cls, MAY_CHANGE, "May change on resuming")


def reference() -> str:
    shared = keys(None)
    own = {name: {x: option for x, option in keys(name).items() if x not in shared} for name in FAMILIES}
    common = {x: option for x, option in own["mingru"].items() if all(y.get(x) == option for y in own.values())}
    first = {x: option for x, option in shared.items() if x.partition(".")[0] not in SECTIONS}
    parts = [INTRODUCTION, table("seed and model", first | common)]
    for family in dict.fromkeys(cls.Config for cls in FAMILIES.values()):
        names = [name for name, cls in FAMILIES.items() if cls.Config is family]
        options = {x: option for x, option in own[names[0]].items() if x not in common}
        note = f"{names_with(family, ADJUSTABLE, 'Adjustable')}\n{resumable(family)}"
        like = "llama" if issubclass(family, RotaryConfig) else "transformer"
        if issubclass(family, RotaryConfig | HybridTransformerConfig) and names != [like]:
            same = [x for x, option in options.items() if own[like].get(x) == option]
            note += f"\nAs for {like}: {', '.join(f'`{x.removeprefix(MODEL)}`' for x in same)}."
            options = {x: option for x, option in options.items() if x not in same}
        parts.append(table(f"model, for {' and '.join(names)}", options, note))
    for section, cls in SECTIONS.items():
        options = {x: option for x, option in shared.items() if x.startswith(f"{section}.")}
        parts.append(table(section, options, resumable(cls)))
    parts.append(table("An entry of data.mixture", schema.options_of(Ingredient), resumable(Ingredient)))
    note = (
        "Flags of `generate`, `chat` and `evaluate`, and keywords in Python. They default to the model's own\n"
        "generation config, then to these."
    )
    return "\n".join([*parts, table("Generation options", schema.options_of(GenerationOptions), note)])


if __name__ == "__main__":
    print(reference(), end="")
