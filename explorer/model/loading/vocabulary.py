"""Loading of the tokenizer and chat template, and rejection of out-of-range token ids."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import jinja2
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations import mistral
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from explorer.errors import UserError
from explorer.model.loading import hub
from explorer.model.loading.components import ModelComponents, read_chat_template

_TEKKEN = "tekken.json"


def load_tokenizer(components: ModelComponents, config: Any) -> Any:
    source = components.tokenizer
    has_vocabulary = source.gguf or source.has_file(*hub.VOCABULARY_FILES)
    missing = UserError(
        f"{source.spec.name} has no tokenizer files. Give --tokenizer the folder or the name of "
        "the model that it was trained from."
    )
    if not (has_vocabulary or source.has_file(hub.TOKENIZER_CONFIG)):
        raise missing
    if _needs_tekken_conversion(source):
        return _convert_tekken(components)
    if source != components.base and source.has_file(hub.MODEL_CONFIG):
        config = AutoConfig.from_pretrained(source.directory, **source.arguments)
    # mistral-common's backend has no Jinja template, offsets or added tokens.
    arguments = source.arguments | {"config": config, "mistral_format": False}
    if components.template != source:
        arguments["chat_template"] = read_chat_template(components.template)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.directory, **arguments)
    except (OSError, TypeError, ValueError) as error:
        if has_vocabulary:
            raise
        raise missing from error
    # With no vocabulary, transformers makes one up from the special tokens.
    if not has_vocabulary and tokenizer.vocab_size < 256:
        raise missing
    if not tokenizer.chat_template:  # a multimodal model may keep it with its processor
        tokenizer.chat_template = read_chat_template(source)
    return tokenizer


def replace_chat_template(tokenizer: Any, source: str) -> None:
    """Give `tokenizer` the Jinja template `source`, which transformers renders in a sandbox."""
    tokenizer.chat_template = source
    with suppress(jinja2.TemplateError, TypeError, ValueError, LookupError):  # it may need other messages
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"Line {error.lineno} of --chat-template is not valid Jinja: {error.message}") from error


def _needs_tekken_conversion(source: hub.ModelSource) -> bool:
    return source.has_file(_TEKKEN) and (
        not source.has_file(hub.TOKENIZER_JSON)
        or get_tokenizer_config(source.directory).get("tokenizer_class") == "MistralCommonBackend"
    )


def _convert_tekken(components: ModelComponents) -> Any:
    """`AutoTokenizer` would omit the BOS and EOS tokens, and mistral-common's chat template."""
    path = str(components.tokenizer.directory / _TEKKEN)
    tokenizer = mistral.convert_tekken_tokenizer(path, read_chat_template(components.template))
    tokenizer.add_bos_token = True
    return tokenizer


def install_token_checks(embedding: Any, tokenizer: Any) -> None:
    """Make `embedding` and `tokenizer` reject token ids that have no embedding.

    A tokenizer may list tokens that the model lacks, which is harmless until one is used.
    """
    vocab_size = len(embedding.weight)
    if len(tokenizer) > vocab_size:
        check = partial(_check_token_ids, tokenizer, vocab_size)
        embedding.__dict__["forward"] = partial(_embed_checked, embedding.forward, check)
        # An option's token is looked up among the logits, and never embedded.
        tokenizer._encode_plus = partial(_encode_checked, tokenizer._encode_plus, check)


def _check_token_ids(tokenizer: Any, vocab_size: int, ids: Iterable[int]) -> None:
    if (token := max(ids, default=0)) >= vocab_size:
        raise UserError(
            f"The token {tokenizer.convert_ids_to_tokens(token)!r} is number {token:,}, but the "
            f"model has only {vocab_size:,} embeddings. Leave it out, or give --tokenizer the one "
            "that "
            "the model was trained with."
        )


def _embed_checked(forward: Any, check: Callable[..., None], ids: Tensor) -> Tensor:
    check(ids.flatten().tolist())  # on a GPU, a lookup out of range would end the process
    return forward(ids)


def _encode_checked(encode: Any, check: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    encoded = encode(*args, **kwargs)
    check(token for token in encoded["input_ids"] if isinstance(token, int))  # not of a batch
    return encoded
