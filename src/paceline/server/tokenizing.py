"""Handles /tokenize and /detokenize, with the same fields as vLLM."""

from paceline.engine.input_processor import InputProcessor
from paceline.server.chat_format import ChatFormat
from paceline.server.errors import bad_request
from paceline.server.generation import option_errors_as_400
from paceline.server.protocol import DetokenizeRequest, TokenizeRequest
from paceline.server.reply import Json


def tokenize(body: TokenizeRequest, input_processor: InputProcessor, chat_format: ChatFormat) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise bad_request("prompt", "give either prompt or messages")
    with option_errors_as_400({} if body.messages is None else {"prompt": "messages"}):
        if body.prompt is None:
            tokens = chat_format.encode(body, [tool.function for tool in body.tools or ()])
        else:
            add_special_tokens = body.add_special_tokens is not False
            tokens = input_processor.tokenizer.encode(
                body.prompt, add_special_tokens=add_special_tokens, limit=input_processor.max_model_len
            )
    token_strs = [input_processor.tokenizer.vocabulary[token] for token in tokens] if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": input_processor.max_model_len,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def detokenize(body: DetokenizeRequest, input_processor: InputProcessor) -> Json:
    if len(body.tokens) > (max_num_tokens := 16 * input_processor.max_model_len):
        raise bad_request("tokens", f"tokens must have at most {max_num_tokens:,} ids")
    with option_errors_as_400({}):
        token_ids = input_processor.checked_ids("tokens", body.tokens)
        return {"prompt": input_processor.tokenizer.decode(token_ids, skip_special_tokens=False)}
