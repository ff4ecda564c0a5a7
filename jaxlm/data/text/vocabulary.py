"""Makes the tokenizer that a config names, training it if it is "char" or "bpe"."""

import dataclasses
from collections.abc import Iterator, Sequence

import tokenizers

from jaxlm.data.options import TokenizerConfig
from jaxlm.data.read.documents import Documents
from jaxlm.data.text import chat_format
from jaxlm.data.text.corpus import CACHE_VERSION
from jaxlm.data.text.encoding import chunks
from jaxlm.data.text.tokenizer import EOS, PAD, Tokenizer
from jaxlm.errors import require
from jaxlm.util.cache import cached
from jaxlm.util.files import digest

TRAINED = ("char", "bpe")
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
        tokenizer = Tokenizer.from_pretrained(config.name).with_special_tokens(config.special_tokens)
        return chat_format.with_template_file(tokenizer, config.chat_template)
    if config.chat_template:  # its characters must be in the alphabet too
        prefix += chat_format.read_template(config.chat_template) + chat_format.PLAIN_CHARACTERS
    signatures = [[documents.signature for documents in group] for group in (train, others)]
    key = digest(CACHE_VERSION, dataclasses.astuple(config), signatures, prefix, needs_pad)
    folder = cached("tokenizers", key, lambda staged: _train(config, train, others, prefix, needs_pad).save(staged))
    return chat_format.with_template_file(Tokenizer.read(folder), config.chat_template)


def _train(
    config: TokenizerConfig, train: Sequence[Documents], others: Sequence[Documents], prefix: str, needs_pad: bool
) -> Tokenizer:
    characters: set[str] = set()
    for text in _texts([*train, *others]):
        characters.update(text)
    require(characters, f"{train[0].name} is empty: it holds no text.")
    characters.update(prefix)
    special = [PAD] if needs_pad else []
    if needs_pad or not all(documents.is_continuous() for documents in [*train, *others]):
        special.append(EOS)
    special = list(dict.fromkeys([*special, *config.special_tokens]))
    backend = from_merges({character: i for i, character in enumerate(sorted(characters))}, [])
    if config.name == "bpe":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")
        size = max(config.vocab_size - len(special), 1)
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=sorted(characters), show_progress=False
        )
        backend.train_from_iterator(_texts(train), trainer)
    if needs_pad:  # an encoder-decoder's, which in transformers must add the EOS itself
        backend.add_special_tokens(special)
        ending = [(EOS, backend.token_to_id(EOS))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single=f"$A {EOS}", special_tokens=ending)
    return Tokenizer.from_backend(backend, special)


def from_merges(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """A BPE over characters. With no merges it is a character tokenizer."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def _texts(groups: Sequence[Documents]) -> Iterator[str]:
    for documents in groups:
        for document in documents.read():
            require(
                document.ids is None,
                f"{documents.name} holds token ids. Set tokenizer.name to the tokenizer that made them.",
            )
            if document.chat is not None:
                yield chat_format.PLAIN_CHARACTERS
            yield from chunks([document.prompt or ""])
            yield from chunks(document.blocks())
