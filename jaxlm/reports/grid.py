"""The runs of a sweep: each combination of some keys' values, and a folder's name for it."""

import itertools
import re
from collections.abc import Mapping, Sequence

from jaxlm.errors import require
from jaxlm.util.files import digest

LONGEST_NAME = 100
Settings = dict[str, str]  # by config key, as typed


def parse(flags: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values, from flags of the form KEY=A,B."""
    axes: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, listed = flag.partition("=")
        key = key.strip().removeprefix("config.")
        require(key and equals, f"--vary={flag} should be a key and its values, as in --vary=seed=0,1,2.")
        require(key not in axes, f"--vary names {key} twice. Give all its values in one flag.")
        axes[key] = values = _split(listed)
        require(all(values), f"--vary={flag} has an empty value.")
        require(len(set(values)) == len(values), f"--vary={flag} has a value twice.")
    return axes


def combinations(axes: Mapping[str, Sequence[str]]) -> dict[str, Settings]:
    """By name. Seeds change slowest, so that a sweep cut short has tried every setting. More values rename no run."""
    keys = sorted(axes, key=lambda key: key != "seed")
    runs = (dict(zip(keys, values)) for values in itertools.product(*(axes[key] for key in keys)))
    return {_name(settings): settings for settings in runs}


def as_list(value: str) -> str:
    """A list as `train` takes it. In a sweep, its items have + between them or brackets around them."""
    if not value.startswith(("[", "(")):
        return value.replace("+", ",")
    return value if re.search("[\"'{]", value) else value[1:-1].replace(" ", "")


def _split(listed: str) -> list[str]:
    """At the commas that are not within brackets."""
    values, depth = [""], 0
    for character in listed:
        if character in "[({":
            depth += 1
        elif character in "])}":
            depth -= 1
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    require(depth == 0, f"The brackets in --vary's {listed} do not match.")
    return [value.strip() for value in values]


def _name(settings: Settings) -> str:
    short = [key.rpartition(".")[2] for key in settings]
    labels = short if len(set(short)) == len(short) else list(settings)
    name = ",".join(sorted(f"{label}={value}" for label, value in zip(labels, settings.values())))
    plain = re.sub(r"[^A-Za-z0-9_.,+=-]+", "_", name)[:LONGEST_NAME]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"
