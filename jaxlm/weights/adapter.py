"""Merges a LoRA adapter, as PEFT saves it, into tensors that still have their foreign names."""

import collections
import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.errors import UserError, require
from jaxlm.util import schema
from jaxlm.util.files import read_json
from jaxlm.weights.layout import Json, Layout
from jaxlm.weights.tensors import ADAPTER_CONFIG, ADAPTER_FILES, Tensor, Tensors, grown, open_tensors, without_wrappers

# Options that we apply, or that leave a trained adapter's maths alone. Any other must be unset.
_UNDERSTOOD = re.compile(
    r"r|lora_alpha|use_rslora|use_dora|(rank|alpha)_pattern|modules_to_save|peft_type"
    r"|init_lora_weights|base_model_name_or_path|revision|trainable_token_indices"
    # What these say can be read from the adapter's tensors and its base's.
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|bias|ensure_weight_tying|fan_in_fan_out"
    # These matter only to training, or to another option.
    r"|lora_dropout|inference_mode|merge_weights|task_type|auto_mapping|peft_version"
    r"|megatron_core|qalora_group_size|(runtime|eva|corda|loftq)_config"
)
# Other values of init_lora_weights, such as "pissa", also change the base's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_FACTORS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_WRAPPED = r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.)"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite the name, the rows' whole values
_CURE = "Merge it with PEFT's merge_and_unload(), and give the merged model."


class PeftAdapter:
    """An adapter's folder. Its options are checked at once, before its base is looked for."""

    def __init__(self, folder: Path, where: str) -> None:
        self.folder, self._where = folder, f"The adapter in {where}"
        self._config = config = read_json(folder / ADAPTER_CONFIG)
        self.revision: str | None = config.get("revision")  # of its base, on the Hub
        unsupported = [key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)]
        if config.get("init_lora_weights") not in _PLAIN_STARTS:
            unsupported = ["init_lora_weights", *unsupported]
        if config.get("peft_type") != "LORA":
            unsupported = ["peft_type"]
        settings = ", ".join(f"{key}={config.get(key)!r}" for key in unsupported)
        require(not unsupported, f"{self._where} has {settings}, which is not supported. {_CURE}")

    def bases(self) -> list[str]:
        """Where the model that it adapts may be: the folders of that name, or else the Hub."""
        name = self._config.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise UserError(f"{self._where} names no model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
        paths = Path(name).expanduser(), self.folder / name
        return [str(path) for path in paths if path.exists()] or [name]

    def applied(self, layout: Layout, base: Tensors, tables: list[str]) -> Tensors:
        """The adapted tensors. In `base`, tied ones are the same object. `tables` name its tokens'."""
        tensors = dict(base)
        spellings = {name.removeprefix(layout.prefix): name for name in base}
        factors: dict[str, Tensors] = collections.defaultdict(dict)  # by module
        own_copies, token_rows = {}, {}
        saved = layout.own_tensors(self._tensors())
        for name, tensor in saved.items():
            if found := re.fullmatch(r"(.*?)\.(lora_.*)", name):
                require(found[2] in _FACTORS, f"{self._where} has the tensor {name}, which is not supported. {_CURE}")
                factors[found[1]][_FACTORS[found[2]]] = tensor
                continue
            plain = re.sub(_WRAPPED, "", name.replace(TOKEN_ROWS, "weight"))
            target = spellings.get(plain.removeprefix(layout.prefix), plain)
            if name.endswith(TOKEN_ROWS) and target in base:
                token_rows[target] = tensor
            elif target not in base or (self._is_copied(plain) and ".original_module." not in name):
                own_copies[target] = tensor
            else:  # a new value for the base's own weight, and so for all that are tied to it
                tensors |= {other: tensor for other in base if base[other] is base[target]}
        tied = [name for name in base if base[name] is base.get(tables[0])]
        tensors |= own_copies
        if self._ties_its_copy() and tables[0] in own_copies:
            tensors |= dict.fromkeys(tied, own_copies[tables[0]])
        if token_rows:
            tensors = self._with_token_rows(tensors, token_rows, tables, tied)

        for module, parts in factors.items():
            weight = spellings.get(f"{module}.weight".removeprefix(layout.prefix))
            if weight is None:
                raise UserError(f"{self._where} adapts {module}, which its base lacks. Is it another model's?")
            # PEFT too goes by the kind of layer, whatever fan_in_fan_out says.
            is_table = f"{module}.lora_embedding_A" in saved
            is_in_out = is_table or bool(re.match(layout.stores_kernels_as_we_do, weight))
            tensors[weight] = self._merged(module, tensors[weight], parts, is_in_out)
        return tensors

    def _ties_its_copy(self) -> bool:
        """PEFT heeds `ensure_weight_tying` for Llama's names. It then saves the embedding's in full."""
        names = self._config.get("modules_to_save") or ()
        is_heeded = any(re.search(r"embed_tokens$|lm_head$|\.(wte|shared)$", name) for name in names)
        return is_heeded and bool(self._config.get("ensure_weight_tying"))

    def _with_token_rows(self, tensors: Tensors, rows: Tensors, tables: list[str], tied: list[str]) -> Tensors:
        """The tensors with their `rows` filled in. The token `tables` grow to hold those."""
        embedding, listed = tables[0], {name: self._token_ids(name) for name in rows}
        owners = {name: name for name in rows}
        # The tables that are tied to the embedding get its rows, unless one lists other tokens.
        if embedding in rows and all(listed.get(x) in (None, listed[embedding]) for x in tied):
            owners |= dict.fromkeys(tied, embedding)
        size = 1 + max((i for name in tables for i in listed.get(name) or ()), default=0)

        @functools.cache  # so that tied tables stay one object
        def filled(table: Tensor, owner: str | None, least: int) -> Tensor:
            ids = [] if owner is None else list(listed[owner] or ())
            fits = owner is None or rows[owner].shape == (len(ids), table.shape[1])
            require(fits, f"{self._where} has rows of {owner} that its trainable_token_indices do not list.")

            def read() -> np.ndarray:
                value = grown(np.array(table.read(), np.float32), (least,))
                if owner is not None:
                    value[ids] = rows[owner].read()
                return value

            return Tensor((max(table.shape[0], least), table.shape[1]), read)

        names = tensors.keys() & {*tables, *rows}
        return tensors | {x: filled(tensors[x], owners.get(x), size if x in tables else 0) for x in names}

    def _token_ids(self, name: str) -> tuple[int, ...] | None:
        """They are one list, or one for each ending of a module's name."""
        ids = self._config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((y for x, y in ids.items() if f".{name}".endswith(f".{x}.weight")), None)
        return ids and schema.convert(ids, tuple[int, ...], f"{self._where}: trainable_token_indices")

    def _tensors(self) -> Tensors:
        saved = open_tensors(self.folder, ADAPTER_FILES)
        require(saved, f"{self._where} holds no tensors. Save the adapter again.")
        return {without_wrappers(x).removeprefix("base_model.model."): saved[x] for x in saved}

    def _is_copied(self, name: str) -> bool:
        """Whether PEFT trained a copy of this tensor's module, which unties it."""
        return any(f"{ending}." in name for ending in self._config.get("modules_to_save") or ())

    def _merged(self, module: str, weight: Tensor, parts: Tensors, is_in_out: bool) -> Tensor:
        rank = self._setting(module, "r", "rank_pattern", int)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern", float)
        require(len(weight.shape) == 2 and rank > 0, f"{self._where} cannot adapt {module} with rank {rank}.")
        d_out, d_in = weight.shape[::-1] if is_in_out else weight.shape
        expected: Json = {"down": (rank, d_in), "up": (d_out, rank)}
        if self._config.get("use_dora"):
            expected["magnitude"] = (d_out,)
        shapes = {part: tensor.shape for part, tensor in parts.items()}
        require(
            shapes == expected,
            f"{self._where} has the shapes {shapes} for {module}, but its config and its base imply {expected}.",
        )
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def read() -> np.ndarray:
            value = np.asarray(weight.read(), np.float32)
            floats = {part: np.asarray(tensor.read(), np.float32) for part, tensor in parts.items()}
            merged = (scale * floats["up"]) @ floats["down"]  # [out, in]
            merged += value.T if is_in_out else value
            if "magnitude" in floats:  # DoRA learns each output's norm apart from its direction
                merged *= (floats["magnitude"] / np.linalg.norm(merged, axis=1))[:, None]
            return merged.T if is_in_out else merged

        return Tensor(weight.shape, read)

    def _setting(self, module: str, key: str, patterns_key: str, kind: type) -> Any:
        """That of the first pattern that ends the module's name, or else the general one."""
        patterns = self._config.get(patterns_key) or {}
        try:
            matches = [y for x, y in patterns.items() if re.fullmatch(rf"(.*\.)?({x})", module)]
        except (re.error, AttributeError) as error:
            raise UserError(f"{self._where}: {patterns_key} should map regular expressions to numbers.") from error
        value = matches[0] if matches else self._config.get(key, 8)  # PEFT's default for both
        return schema.convert(value, kind, f"{self._where}: {key}")
