"""One tokenizer class for trained and downloaded ones. It runs on `tokenizers`, as transformers is slow to import."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from jaxlm.data.readers import SEPARATOR
from jaxlm.errors import UserError, first_line, require
from jaxlm.files import digest

EOS, PAD = SEPARATOR, "<pad>"
_BACKEND_FILE, _SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re))")  # some tokenizers, such as T5's, ask for it to be dropped


class UnknownCharacter(UserError):
    """A text has a character outside a trained tokenizer's alphabet."""


class Tokenizer:
    """Holds the files that transformers saves for a tokenizer, and encodes and decodes with them."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        self._spec, self._settings = json.loads(files[_BACKEND_FILE]), json.loads(files[_SETTINGS_FILE])
        self._backend = tokenizers.Tokenizer.from_buffer(files[_BACKEND_FILE])
        self._backend.no_padding()
        self._backend.no_truncation()
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(self._vocabulary.values(), default=-1) + 1
        self.eos_id, self.pad_id, self.bos_id = (self._special(role) for role in ("eos", "pad", "bos"))

    @classmethod
    def from_backend(cls, backend: tokenizers.Tokenizer, special_tokens: Sequence[str] = ()) -> Self:
        """Wraps a tokenizer made here. EOS and PAD, if they are among the special tokens, get their roles."""
        backend.add_special_tokens(list(special_tokens))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= {f"{role}_token": x for role, x in (("eos", EOS), ("pad", PAD)) if x in special_tokens}
        return cls({_BACKEND_FILE: backend.to_str().encode(), _SETTINGS_FILE: json.dumps(settings).encode()})

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> Self:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
        require(_BACKEND_FILE in files, f"{type(tokenizer).__name__} is not supported: it has no {_BACKEND_FILE}.")
        return cls(files)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Whatever `AutoTokenizer` opens: a Hub id or a folder."""
        import transformers

        transformers.logging.set_verbosity_error()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
        except Exception as error:  # it raises whatever its parsers and its HTTP client do
            raise UserError(f"Cannot load a tokenizer from {name}: {first_line(error)}") from error
        # Given a model's folder with no tokenizer files, transformers makes an empty tokenizer and says nothing.
        require(len(tokenizer) > len(set(tokenizer.all_special_tokens)) + 1, f"{name} holds no tokenizer files.")
        return cls.from_transformers(tokenizer)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Opens what `save` wrote."""
        try:
            return cls({name: (folder / name).read_bytes() for name in (_BACKEND_FILE, _SETTINGS_FILE)})
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the tokenizer in {folder}: {first_line(error)}") from error

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def to_transformers(self) -> Any:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def with_special_tokens(self, tokens: Sequence[str]) -> Self:
        """A copy in which the tokens are special, new ones numbered in order from the end of the vocabulary."""
        if all(self._vocabulary.get(token) in self.special_ids for token in tokens):
            return self
        tokenizer = self.to_transformers()
        extra = list(dict.fromkeys([*tokenizer.extra_special_tokens, *tokens]))
        tokenizer.add_special_tokens({"extra_special_tokens": extra})
        for role, token in (("eos_token", EOS), ("pad_token", PAD)):
            if token in tokens and getattr(tokenizer, role) is None:
                setattr(tokenizer, role, token)
        return self.from_transformers(tokenizer)

    def encode(self, texts: Sequence[str], places: Sequence[str] | None = None) -> list[np.ndarray]:
        """Each text's ids, with nothing added. `places` say, for an error message, where the texts came from."""
        for i, text in enumerate(texts if self._outside_alphabet else ()):
            if found := self._outside_alphabet and self._outside_alphabet.search(self._added.sub("", text)):
                raise UnknownCharacter(
                    f"{places[i] if places else 'The text'} has the character {found[0]!r} (U+{ord(found[0]):04X}), "
                    "which the tokenizer did not see when it was trained."
                )
        encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encoded]

    def decode(self, ids: Sequence[int] | np.ndarray, *, keep_special: bool = False) -> str:
        text = self._backend.decode([int(i) for i in ids], skip_special_tokens=not keep_special)
        tidies = self._settings.get("clean_up_tokenization_spaces") and self._spec["model"]["type"] != "BPE"
        return _LOOSE_SPACE.sub("", text).replace(" ' ", "'") if tidies else text

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after an encoder-decoder's source or target. The last is EOS."""
        probe = self._backend.encode("a")
        real = [i for i, added in enumerate(probe.special_tokens_mask) if not added]
        before, after = (probe.ids[: real[0]], probe.ids[real[-1] + 1 :]) if real else ([], [])
        return before, after if self.eos_id is None or self.eos_id in after else [*after, self.eos_id]

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self._backend.get_added_tokens_decoder().items() if token.special)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies how text is encoded."""
        return digest(self._spec, self.eos_id)

    @functools.cached_property
    def vocabulary_fingerprint(self) -> str:
        """Identifies what the ids mean."""
        return digest(self._vocabulary)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 text that each id adds in the middle of a sequence."""
        decoders = json.dumps(self._spec["decoder"])
        added = {i: token.content for i, token in self._backend.get_added_tokens_decoder().items()}
        pieces = [b""] * self.size
        for token, i in self._vocabulary.items():
            if i in added:
                pieces[i] = added[i].encode()
            elif "ByteLevel" in decoders:
                pieces[i] = token.translate(_BYTE_OF_SYMBOL).encode("latin-1", "replace")
            elif "ByteFallback" in decoders and re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[i] = bytes.fromhex(token[3:5])
            elif "WordPiece" in decoders:
                pieces[i] = (token[2:] if token.startswith("##") else f" {token}").encode()
            else:
                pieces[i] = (token.replace("▁", " ") if "\\u2581" in decoders else token).encode()
        return pieces

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        """[size]: the bytes of text that each id stands for. Special tokens stand for none."""
        return np.array([0 if i in self.special_ids else len(piece) for i, piece in enumerate(self.token_bytes)])

    def _special(self, role: str) -> int | None:
        token = self._settings.get(f"{role}_token")
        return self._vocabulary.get(token["content"] if isinstance(token, dict) else token)

    @functools.cached_property
    def _outside_alphabet(self) -> re.Pattern[str] | None:
        """Matches the characters that a BPE with neither bytes nor an unknown token would silently drop."""
        model = self._spec["model"]
        rewrites = self._spec["normalizer"] or (self._spec["pre_tokenizer"] or {"type": "Split"})["type"] != "Split"
        if model["type"] != "BPE" or model["unk_token"] or model["byte_fallback"] or rewrites:
            return None
        return re.compile(f"[^{re.escape(''.join(token for token in model['vocab'] if len(token) == 1))}\ud800]")

    @functools.cached_property
    def _added(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(token["content"]) for token in self._spec["added_tokens"]) or "(?!)")


# A byte-level vocabulary spells the 68 bytes that are not printable as the characters from U+0100 on.
_BYTE_OF_SYMBOL = dict(enumerate((x for x in range(256) if not chr(x).isprintable() or x == 32), 256))
