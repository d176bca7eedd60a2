"""vLLM's routes for the tokenizer."""

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.openai import chat
from jaxserve.api.openai.schema import DetokenizeBody, TokenizeBody
from jaxserve.errors import InvalidRequestError
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tools import read_tools


def tokenize(context: Context, body: TokenizeBody) -> Json:
    context.model_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    if body.prompt is not None and body.tools:
        raise InvalidRequestError("tools are rendered with messages, and this request has a prompt.", "tools")
    if body.prompt is not None and body.mm_processor_kwargs:
        raise InvalidRequestError(
            "Only messages can hold pictures, and this request has a prompt.", "mm_processor_kwargs"
        )
    if body.prompt is None:
        prompt = chat.render(context, body, read_tools(body.tools))
    else:
        prompt = TextPrompt(source=body.prompt, add_special_tokens=body.add_special_tokens is not False)
    tokens = context.tokens_to_count(prompt)
    backend = context.admission.tokenizer(prompt.param).backend
    names = list(map(backend.id_to_token, tokens)) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context.info.max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(context: Context, body: DetokenizeBody) -> Json:
    admission = context.admission
    context.model_name(body.model)
    return {"prompt": admission.tokenizer("tokens").decode(admission.token_ids("tokens", body.tokens))}
