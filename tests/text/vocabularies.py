"""Small trained tokenizers of both kinds, and text to try them on."""

import inspect
import io
import textwrap

import sentencepiece
import tokenizers
import transformers
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import generate_merges

CORPUS = [*inspect.getsource(textwrap).splitlines(keepends=True), *["天气 12345 é it's\n\n"] * 30]
PIECES = [*"ab Z.'\n\t/=_", "  ", "\r\n", "the", " width", "Text", "'s", "'LL", "1234567", "٣"]
PIECES += ["天气", "😀", "👩‍🔬", "é", "e\u0301", "\u00a0", "<s>", "</s>", "<|turn|>", "<b>"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def sentencepiece_model(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(saved := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        **{"allow_whitespace_only_pieces": True, "num_threads": 1} | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())


def llama_2(**options):
    model = sentencepiece_model()
    vocab = {model.id_to_piece(token): token for token in range(model.vocab_size())}
    merges = generate_merges(vocab, {piece: model.get_score(i) for piece, i in vocab.items()})
    return transformers.LlamaTokenizer(vocab, merges, **options)


def byte_level(pre_tokenizer):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    # Merges that cross words make a wrong cut show.
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(
        CORPUS + [a + b for a in PIECES[:-4] for b in PIECES[:-4]] * 9, trainer
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    return inner
