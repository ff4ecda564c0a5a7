"""Opens or trains the tokenizer that a config names, and adds new characters to an alphabet."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers
from tokenizers.trainers import BpeTrainer

from jaxlm.data.options import TokenizerConfig
from jaxlm.data.read.columns import Document
from jaxlm.data.read.documents import Documents
from jaxlm.data.text import chat_format
from jaxlm.data.text.corpus import CACHE_VERSION
from jaxlm.data.text.encoding import chunks
from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
from jaxlm.errors import require
from jaxlm.util import notices
from jaxlm.util.cache import cached
from jaxlm.util.files import digest

TRAINED = ("char", "bpe", "byte_bpe")
# Merges stay inside a word, a number or a run of signs (with the space before it), or white space.
_WORD = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


def make_tokenizer(
    config: TokenizerConfig,
    train: Sequence[Documents],
    others: Sequence[Documents],
    prefix: str,
    needs_pad: bool,
) -> Tokenizer:
    """A trained tokenizer takes its alphabet from all documents, and its merges from `train`."""
    if config.name not in TRAINED:
        tokenizer = Tokenizer.from_pretrained(config.name)
        tokenizer = tokenizer.with_special_tokens(config.special_tokens)
        return chat_format.with_template_file(tokenizer, config.chat_template)
    if config.chat_template:  # its characters must be in the alphabet too
        prefix += chat_format.read_template(config.chat_template) + chat_format.PLAIN_CHARACTERS

    def build(folder: Path) -> None:
        _train(config, train, others, prefix, needs_pad).save(folder)

    signatures = [[documents.signature for documents in group] for group in (train, others)]
    key = digest(CACHE_VERSION, dataclasses.astuple(config), signatures, prefix, needs_pad)
    tokenizer = Tokenizer.read(cached("tokenizers", key, build))
    return chat_format.with_template_file(tokenizer, config.chat_template)


def grown(tokenizer: Tokenizer, groups: Iterable[Documents], prefix: str) -> Tokenizer:
    """With an id for each character of the documents, if it has an alphabet of characters."""
    template = str(tokenizer.chat_template or "")
    if template == chat_format.plain_template(tokenizer):
        template = ""  # all that it writes is in PLAIN_CHARACTERS
    documents = (document for group in groups for document in group.read())
    texts = (text for document in documents for text in _texts_of(document, template))
    larger = tokenizer.with_characters_of(itertools.chain([prefix], texts))
    if new := [repr(larger.decode([i])) for i in range(tokenizer.size, larger.size)]:
        notices.remark(f"New characters in the vocabulary: {notices.some(new, 8)}")
    return larger


def from_merges(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """A BPE over characters. With no merges it is a character tokenizer."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def _train(
    config: TokenizerConfig,
    train: Sequence[Documents],
    others: Sequence[Documents],
    prefix: str,
    needs_pad: bool,
) -> Tokenizer:
    characters: set[str] = set()
    for text in _texts([*train, *others]):
        characters.update(text)
    require(characters, f"{train[0].name} is empty: it holds no text.")
    alphabet = sorted(characters.union(prefix))
    special = [PAD] if needs_pad else []
    if needs_pad or not all(documents.is_continuous() for documents in [*train, *others]):
        special.append(EOS)
    special = list(dict.fromkeys([*special, *config.special_tokens]))

    backend = from_merges({character: i for i, character in enumerate(alphabet)}, [])
    if config.name != "char":
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")
        if config.name == "byte_bpe":
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, to_bytes])
            backend.decoder = tokenizers.decoders.ByteLevel()
            alphabet = to_bytes.alphabet()
        size = max(config.vocab_size - len(special), 1)
        trainer = BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(_texts(train), trainer)
    if needs_pad:  # an encoder-decoder's, which in transformers must add the EOS itself
        backend.add_special_tokens(special)
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"$A {EOS}", special_tokens=[(EOS, backend.token_to_id(EOS))]
        )
    return Tokenizer.from_backend(backend, special)


def _texts(groups: Sequence[Documents]) -> Iterator[str]:
    cure = "Set tokenizer.name to the tokenizer that made them."
    for documents in groups:
        problem = f"{documents.name} holds token ids. {cure}"
        require(documents.shards is None, problem)
        for document in documents.read():
            require(document.ids is None, problem)
            yield from _texts_of(document)


def _texts_of(document: Document, template: str = "") -> Iterator[str]:
    if document.chat is not None:
        yield chat_format.characters_of(document.chat) + template
    yield from chunks([document.prompt or ""])
    yield from chunks(document.blocks())
