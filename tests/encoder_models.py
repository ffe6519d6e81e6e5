"""Tiny random embedding and reranking models, written by transformers and sentence-transformers."""

import string

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer

MAX_LENGTH = 24
DIMENSIONS = 32
CLS, SEP = 2, 3
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]


def write_transformer(folder, model_class=AutoModel, family="bert", **changes):
    """Each letter of a text is one token."""
    sizes = {"vocab_size": len(VOCABULARY), "hidden_size": DIMENSIONS, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": MAX_LENGTH, "initializer_range": 0.3}
    torch.manual_seed(0)
    model_class.from_config(AutoConfig.for_model(family, **sizes | changes)).save_pretrained(folder)
    BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def add_modules(folder, pooling="mean", *, normalizes=True, **settings):
    """Makes an embedding model of the transformer in the folder."""
    first = Transformer(str(folder))
    modules = [first, Pooling(first.get_embedding_dimension(), pooling), *[Normalize()] * normalizes]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def write_embedder(folder):
    return add_modules(write_transformer(folder))


def write_reranker(folder, num_labels=1):
    return write_transformer(folder, AutoModelForSequenceClassification, num_labels=num_labels)
