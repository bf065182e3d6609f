"""A command's prompt: a text, or a chat's messages."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from typer import Option

from kvcompress.cli.paths import read_nonempty_text
from kvcompress.core.errors import InputError, UsageError

if TYPE_CHECKING:
    from kvcompress.connectors.transformers.forward import Tokenizer

PromptFile = Annotated[Path | None, Option("--prompt-file", help="Text, tokenised as it is, with no chat template.")]
MessagesFile = Annotated[Path | None, Option("--messages", help="Or a chat, as JSON, for the model's chat template.")]


class _Chat(msgspec.Struct):
    """As in a request to a chat server, whose other fields leave the prompt as it is."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Prompt(NamedTuple):
    path: Path
    content: str | _Chat

    def ids(self, tokenizer: "Tokenizer", *, to_answer: bool = False) -> list[int]:
        """With `to_answer`, a last message from the assistant is left open, for the model to go on with."""
        from jinja2 import TemplateError

        from kvcompress.connectors.transformers.prompts import encode, encode_prompt

        if isinstance(chat := self.content, str):
            return encode_prompt(tokenizer, chat)
        if not (chat.chat_template or tokenizer.chat_template):
            raise InputError("the model has no chat template, so it cannot take --messages; give --prompt-file")
        role, options = chat.messages[-1]["role"], msgspec.structs.asdict(chat)
        if chat.continue_final_message is None:
            options["continue_final_message"] = to_answer and role == "assistant" and not chat.add_generation_prompt
        if chat.add_generation_prompt is None:
            is_asked = to_answer or role not in ("system", "assistant")
            options["add_generation_prompt"] = is_asked and not options["continue_final_message"]
        messages, options = options.pop("messages"), (options.pop("chat_template_kwargs") or {}) | options
        try:
            ids = encode(tokenizer, tokenizer.apply_chat_template(messages, **options | {"tokenize": False}))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template cannot take {self.path}: {error}") from None
        return ids


def read_prompt(prompt_file: Path | None, messages: Path | None) -> Prompt:
    if prompt_file and not messages:
        return Prompt(prompt_file, read_nonempty_text(prompt_file))
    if prompt_file or not messages:
        raise UsageError("give one of --prompt-file and --messages")
    try:
        found = msgspec.json.decode(read_nonempty_text(messages))
        chat = msgspec.convert({"messages": found} if isinstance(found, list) else found, _Chat)
    except msgspec.DecodeError as error:
        raise InputError(f"{messages} is no JSON list of messages, or object with `messages`: {error}") from None
    for number, message in enumerate(chat.messages, 1):
        message["content"] = _text_of(message, f"message {number} of {messages}")
    return Prompt(messages, chat)


def _text_of(message: dict[str, Any], name: str) -> str:
    content = message.get("content") or ("" if message.get("tool_calls") else message.get("content"))
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise InputError(f"{name} needs a `role` and a `content`")
    if isinstance(content, str):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise InputError(f"{name} has a part that is not text; only the Python calls take images")
    return "\n".join(part["text"] for part in content)
