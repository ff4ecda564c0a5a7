"""One class for trained and downloaded tokenizers. It avoids transformers' slow import."""

import functools
import hashlib
import importlib.metadata
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from jaxlm.data.read.readers import SEPARATOR
from jaxlm.data.read.tasks import BLANK
from jaxlm.errors import UserError, first_line, require
from jaxlm.util import hub
from jaxlm.util.cache import cached
from jaxlm.util.files import digest

EOS, PAD = SEPARATOR, "<pad>"
_BACKEND_FILE, _SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates/"  # such as tool_use.jinja
# All that transformers may save for a tokenizer. A model's folder holds other files beside them.
_FILES = ("tokenizer*", "*.jinja", f"{_MORE_TEMPLATES}*", "chat_template.json", "special_tokens_map.json")
_FILES_OF_VOCABULARY = ("added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes")
_ROLES = "eos_token", "pad_token", "bos_token"
_ANCHOR = "\ue000"  # a character for private use, which no vocabulary joins to another
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re))")  # T5's tokenizer, for one, drops it


class UnknownCharacter(UserError):
    """A text has a character outside a trained tokenizer's alphabet."""


class Tokenizer:
    """Holds the files that transformers saves for a tokenizer, and runs on `tokenizers`."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files
        self._spec = json.loads(files[_BACKEND_FILE])
        self._settings = json.loads(files[_SETTINGS_FILE])
        self._backend = tokenizers.Tokenizer.from_str(files[_BACKEND_FILE].decode())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(self._vocabulary.values(), default=-1) + 1
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self.added_ids = frozenset(self._added_tokens)
        self.special_ids = frozenset(i for i, token in self._added_tokens.items() if token.special)
        self._roles: dict[str, str] = {  # such as eos_token
            key: token["content"] if isinstance(token, dict) else token
            for key, token in self._settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        ids = {role: self._vocabulary.get(token) for role, token in self._roles.items()}
        self.eos_id, self.pad_id, self.bos_id = map(ids.get, _ROLES)
        model = self._spec["model"]
        self.unknown_id = model.get("unk_id", self._vocabulary.get(model.get("unk_token")))
        self.has_chat_template = bool(self.chat_template)

    @classmethod
    def from_backend(cls, backend: tokenizers.Tokenizer, special_tokens: Sequence[str] = ()) -> Self:
        """Wraps a tokenizer made here. EOS and PAD get their roles if they are special."""
        backend.add_special_tokens(list(special_tokens))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= {f"{role}_token": x for role, x in (("eos", EOS), ("pad", PAD)) if x in special_tokens}
        return cls({_BACKEND_FILE: backend.to_str().encode(), _SETTINGS_FILE: json.dumps(settings).encode()})

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> Self:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = _read_files(Path(folder), ["**/*"])
        require(_BACKEND_FILE in files, f"{type(tokenizer).__name__} is not supported: it has no {_BACKEND_FILE}.")
        return cls(files)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Whatever `AutoTokenizer` opens: a Hub id or a folder.

        A folder's is cached, since importing `AutoTokenizer` takes seconds and imports PyTorch.
        """
        folder = Path(name).expanduser()
        if not (folder / _BACKEND_FILE).is_file():
            return cls._from_auto_class(name)
        files = _read_files(folder, [*_FILES, *_FILES_OF_VOCABULARY, "config.json"])
        contents = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        key = digest(contents, importlib.metadata.version("transformers"))
        return cls.read(cached("tokenizers", key, lambda staged: cls._from_auto_class(name).save(staged)))

    @classmethod
    def _from_auto_class(cls, name: str) -> Self:
        import transformers

        with hub.explained(f"a tokenizer from {name}"):
            path = os.path.expanduser(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer in silence.
        ordinary = len(tokenizer) - len(set(tokenizer.all_special_tokens))
        require(ordinary > 1, f"{name} holds no tokenizer files.")
        folder = Path(name).expanduser()
        # transformers drops these files, and other tools read them.
        originals = _read_files(folder, _FILES_OF_VOCABULARY[1:]) if folder.is_dir() else {}
        return cls(originals | cls.from_transformers(tokenizer)._files)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Opens what `save` wrote."""
        try:
            needed = {name: (folder / name).read_bytes() for name in (_BACKEND_FILE, _SETTINGS_FILE)}
            return cls(_read_files(folder, [*_FILES, *_FILES_OF_VOCABULARY]) | needed)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the tokenizer in {folder}: {first_line(error)}") from error

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def to_transformers(self) -> Any:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def to_chat_renderer(self) -> Any:
        """transformers' plainest tokenizer, quick to import, with what a chat template reads."""
        import transformers

        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        options = self._roles | {"chat_template": self.chat_template}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=empty, **options)

    def with_special_tokens(self, tokens: Sequence[str]) -> Self:
        """A copy in which the tokens are special. New ones get the next ids, in order."""
        if all(self._vocabulary.get(token) in self.special_ids for token in tokens):
            return self
        tokenizer = self.to_transformers()
        extra = list(dict.fromkeys([*tokenizer.extra_special_tokens, *tokens]))
        tokenizer.add_special_tokens({"extra_special_tokens": extra})
        for role, token in (("eos_token", EOS), ("pad_token", PAD)):
            if token in tokens and getattr(tokenizer, role) is None:
                setattr(tokenizer, role, token)
        return type(self)(self._files | self.from_transformers(tokenizer)._files)

    def with_characters_of(self, texts: Iterable[str]) -> Self:
        """A copy that can encode the texts. Old ids stay, and new characters get the next ones.

        Only a tokenizer with an alphabet of characters grows, and only it reads `texts`.
        """
        if not self._outside_alphabet:
            return self
        new = sorted({character for text in texts for character in self.unknown_in(text)})
        if not new:
            return self
        # Special tokens join the model's own table, or opening the file would number them anew.
        ids = self._vocabulary | {character: i for i, character in enumerate(new, self.size)}
        table = dict(sorted(ids.items(), key=lambda item: item[1]))
        return self._with_spec(model=self._spec["model"] | {"vocab": table})

    @functools.cached_property
    def chat_template(self) -> Any:
        """Its Jinja text, or several by name, or None."""
        own = self._files.get(_TEMPLATE_FILE)
        default = self._settings.get("chat_template") if own is None else own.decode()
        files = self._files.items()
        named = {Path(x).stem: text.decode() for x, text in files if x.startswith(_MORE_TEMPLATES)}
        if not named:
            return default
        return named | {"default": default} if default else named

    def with_chat_template(self, template: str) -> Self:
        settings = {key: value for key, value in self._settings.items() if key != "chat_template"}
        changed = {_TEMPLATE_FILE: template.encode(), _SETTINGS_FILE: json.dumps(settings, indent=2).encode()}
        kept = {name: x for name, x in self._files.items() if not name.startswith(_MORE_TEMPLATES)}
        return type(self)(kept | changed)

    def with_escape(self, escape: str, tokens: Collection[str]) -> Self:
        """A copy that deletes `escape`, so that one of `tokens` with it inside is ordinary text."""
        deletion = {"type": "Replace", "pattern": {"String": escape}, "content": ""}
        steps = [deletion, *filter(None, [self._spec["normalizer"]])]
        added = [  # they must be looked for before the deletion
            token | {"normalized": False} if token["content"] in tokens else token
            for token in self._spec["added_tokens"]
        ]
        normalizer = {"type": "Sequence", "normalizers": steps}
        return self._with_spec(normalizer=normalizer, added_tokens=added)

    def encode(
        self, texts: Sequence[str], places: Sequence[str] | None = None, after: Sequence[str] | None = None
    ) -> list[np.ndarray]:
        """Each text's ids, with nothing added. `places` name the texts in error messages.

        `after` gives the character before each text, or "". After one, no leading space is added.
        """
        for i, text in enumerate(texts):
            if self._outside_alphabet and (unknown := self.unknown_in(text)):
                where = places[i] if places else "The text"
                raise UnknownCharacter(
                    f"{where} has the character {unknown[0]!r} (U+{ord(unknown[0]):04X}), "
                    "which the tokenizer did not see when it was trained."
                )
        if after is None or not self._adds_space:
            return self._ids(texts)
        # The space goes before an anchor instead, whose ids are then taken off.
        anchors = {x: _ANCHOR + x if self.drops_at_end(x) else _ANCHOR for x in set(after) if x}
        anchored = [anchors.get(last, "") + text for last, text in zip(after, texts)]
        start = len(self._ids([_ANCHOR])[0])
        return [ids[start:] if last else ids for last, ids in zip(after, self._ids(anchored))]

    def spans(self, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A text's ids, and where in it each starts and stops."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.array(encoding.ids, np.int64), starts, stops

    def id_of(self, token: str) -> int:
        return self._vocabulary[token]

    def unknown_in(self, text: str) -> list[str]:
        """The characters of a text that have no id, or only the unknown token's."""
        if self._outside_alphabet:
            return self._outside_alphabet.findall(self.added_pattern.sub("", text))
        spans = (text[a:b] for i, a, b in zip(*self.spans(text)) if i == self.unknown_id)
        return list("".join(x.strip() for x in spans if not self.added_pattern.fullmatch(x)))

    def without_unseen(self, text: str) -> str:
        """A text that `encode` will take."""
        if not self._outside_alphabet:
            return text
        pattern = f"({self.added_pattern.pattern})|{self._outside_alphabet.pattern}"
        return re.sub(pattern, lambda found: found[1] or "", text)

    def without_eos(self, text: str) -> str:
        """A text without the EOS that was typed at its end."""
        eos = "" if self.eos_id is None else self._backend.id_to_token(self.eos_id)
        while eos and text.rstrip().endswith(eos):
            text = text.rstrip().removesuffix(eos)
        return text

    def drops_at_end(self, character: str) -> bool:
        """Whether it is white space that is dropped at a text's end, and joins the next token."""
        if not character.isspace():
            return False
        without, with_it = self._ids([_ANCHOR, _ANCHOR + character])
        return np.array_equal(without, with_it)

    def with_bos(self, ids: np.ndarray) -> np.ndarray:
        """The ids with what the tokenizer puts first, if anything, unless that was typed."""
        before = self.frame[0]
        if ids[: len(before)].tolist() == before:
            return ids
        return np.concatenate([before, ids]).astype(np.int64)

    def decode(self, ids: Sequence[int] | np.ndarray, *, keep_special: bool = False, goes_on: bool = False) -> str:
        """`goes_on` says that other text comes before, so that a space at the start is kept."""
        if goes_on:
            start = self._ids(["a"])[0].tolist()
            return self.decode([*start, *ids], keep_special=keep_special)[len(self.decode(start)) :]
        text = self._backend.decode([int(i) for i in ids], skip_special_tokens=not keep_special)
        tidies = self._settings.get("clean_up_tokenization_spaces") and self._spec["model"]["type"] != "BPE"
        return _LOOSE_SPACE.sub("", text).replace(" ' ", "'") if tidies else text

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text. The last is always EOS."""
        probe = self._backend.encode("a")
        real = [i for i, added in enumerate(probe.special_tokens_mask) if not added]
        before, after = (probe.ids[: real[0]], probe.ids[real[-1] + 1 :]) if real else ([], [])
        if self.eos_id is not None and self.eos_id not in after:
            after.append(self.eos_id)
        return before, after

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies how text is encoded, and chats are."""
        return digest(self._spec, self.eos_id, self.bos_id, self.chat_template)

    @functools.cached_property
    def vocabulary_fingerprint(self) -> str:
        """Identifies what the ids mean."""
        return digest(self._vocabulary)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 text that each id adds in the middle of a sequence."""
        decoders = json.dumps(self._spec["decoder"])
        pieces = [b""] * self.size
        for token, i in self._vocabulary.items():
            if i in self.added_ids:
                pieces[i] = self._added_tokens[i].content.encode()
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

    def _with_spec(self, **changes: Any) -> Self:
        return type(self)(self._files | {_BACKEND_FILE: json.dumps(self._spec | changes).encode()})

    def _ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encoded]

    @functools.cached_property
    def _adds_space(self) -> bool:
        """Whether a text gets a space in front, as with SentencePiece."""
        ids = self._ids(["a"])[0]
        has_spaces = self._spec["model"]["type"] != "WordPiece"
        return has_spaces and len(ids) > 0 and self.token_bytes[ids[0]].startswith(b" ")

    @functools.cached_property
    def _outside_alphabet(self) -> re.Pattern[str] | None:
        """Matches what a BPE with neither bytes nor an unknown token would drop in silence."""
        model = self._spec["model"]
        pre_tokenizer = self._spec["pre_tokenizer"]
        rewrites = self._spec["normalizer"] or (pre_tokenizer and pre_tokenizer["type"] != "Split")
        if model["type"] != "BPE" or model["unk_token"] or model["byte_fallback"] or rewrites:
            return None
        alphabet = "".join(token for token in model["vocab"] if len(token) == 1)
        return re.compile(f"[^{re.escape(alphabet)}\ud800]")

    @functools.cached_property
    def added_pattern(self) -> re.Pattern[str]:
        tokens = sorted((token["content"] for token in self._spec["added_tokens"]), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


@functools.cache
def number_tokenizer(size: int) -> Tokenizer:
    """That of the generated tasks."""
    words = {"_": BLANK} | {str(i): i for i in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="_"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_tokens(["_"])  # so that a blank is not reported as an unknown word
    return Tokenizer.from_backend(backend)


def _read_files(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


# A byte-level vocabulary spells the 68 unprintable bytes as the characters from U+0100 on.
_BYTE_OF_SYMBOL = dict(enumerate((x for x in range(256) if not chr(x).isprintable() or x == 32), 256))
