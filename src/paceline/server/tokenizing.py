"""Handles /tokenize and /detokenize, with the same fields as vLLM."""

from paceline.server.chat import chat_conversation
from paceline.server.errors import bad_request
from paceline.server.generation import ServedModel
from paceline.server.protocol import DetokenizeRequest, TokenizeRequest
from paceline.server.reply import Json


def tokenize(body: TokenizeRequest, model: ServedModel) -> Json:
    input_processor = model.input_processor
    if (body.prompt is None) == (body.messages is None):
        raise bad_request("prompt", "give either prompt or messages")
    with model.refusing(prompt="prompt" if body.messages is None else "messages"):
        if body.prompt is None:
            tokens = model.chat_format.encode(chat_conversation(body))
        else:
            add_special_tokens = body.add_special_tokens is not False
            tokens = input_processor.tokenizer.encode(
                body.prompt, add_special_tokens=add_special_tokens, limit=input_processor.max_model_len
            )
    token_strs = [input_processor.tokenizer.vocabulary[token] for token in tokens] if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": input_processor.context_length,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def detokenize(body: DetokenizeRequest, model: ServedModel) -> Json:
    input_processor = model.input_processor
    if len(body.tokens) > (max_num_tokens := 16 * input_processor.max_model_len):
        raise bad_request("tokens", f"tokens must have at most {max_num_tokens:,} ids")
    with model.refusing():
        token_ids = input_processor.checked_ids("tokens", body.tokens)
        return {"prompt": input_processor.tokenizer.decode(token_ids, skip_special_tokens=False)}
