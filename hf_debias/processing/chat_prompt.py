"""Token ids for models that have a chat template."""

from collections.abc import Sequence
from typing import Any

from hf_debias.errors import UserError, format_option
from hf_debias.processing.chat_template import add_prompt_to_template
from hf_debias.processing.prompt import Prompt

_ANSWER_PLACEHOLDER = "\ue000"  # a private-use character, which no template contains


class ChatPrompt(Prompt):
    """The token ids of prompts and answers, equal to those that the processor gives for the whole conversation.

    Args:
        processor: The model's processor. Its chat template is replaced by one that applies `prompt`.
        image_token: The placeholder that the processor expands to an image's tokens.
        prompt: The user's turn, containing `{question}`.
        system_prompt: The system message, in place of the template's default.
    """

    def __init__(self, processor: Any, image_token: str, prompt: str, system_prompt: str | None) -> None:
        super().__init__(processor.tokenizer, prompt, [image_token])
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(image_token)
        self.template = add_prompt_to_template(processor.chat_template, prompt, system_prompt)
        processor.chat_template = self.template

        conversation = _create_conversation("?", has_image=True)
        (self.answer_context,) = self._render([conversation])
        if self.answer_context.count(image_token) != 1:
            raise UserError(
                f"A formatted question must contain {image_token} once, from the chat template and not from "
                f"{format_option('prompt')} or {format_option('system_prompt')}, but it is "
                f"{self.answer_context[:300]!r}."
            )
        if system_prompt and system_prompt.strip() not in self.answer_context:
            raise UserError(f"The model's chat template drops system messages. Omit {format_option('system_prompt')}.")

        answer_turn = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER_PLACEHOLDER}]}
        (text,) = self._render([[*conversation, answer_turn]], add_generation_prompt=False)
        before_answer, _, after_answer = text.partition(_ANSWER_PLACEHOLDER)
        self.answer_prefix = before_answer.removeprefix(self.answer_context)
        # LLaVA-1.5's template ends a turn with a space, where the model was trained to generate its EOS token.
        turn_end = self._control_pattern.match(after_answer.lstrip())
        self.stop_token_id = self.tokenizer.convert_tokens_to_ids(turn_end[0] if turn_end else self.tokenizer.eos_token)

    def _render(self, conversations: list[list[dict[str, Any]]], add_generation_prompt: bool = True) -> list[str]:
        return self.tokenizer.apply_chat_template(
            conversations, chat_template=self.template, add_generation_prompt=add_generation_prompt, tokenize=False
        )

    def _encode(self, questions: Sequence[str], has_image: bool) -> list[list[int]]:
        texts = self._render([_create_conversation(self.escape(question), has_image) for question in questions])
        has_bos = bool(self.tokenizer.bos_token) and texts[0].startswith(self.tokenizer.bos_token)
        return self.tokenizer(texts, add_special_tokens=not has_bos, verbose=False)["input_ids"]

    def encode_multimodal_prompts(self, questions: Sequence[str], image_span: list[int]) -> list[list[int]]:
        prompts = self._encode(questions, has_image=True)
        index = prompts[0].index(self.image_token_id)
        return [prompt[:index] + image_span + prompt[index + 1 :] for prompt in prompts]

    def encode_text_prompts(self, questions: Sequence[str]) -> list[list[int]]:
        return self._encode(questions, has_image=False)

    def encode_answers(self, answers: Sequence[str]) -> list[list[int]]:
        if self.answer_prefix.strip():
            raise UserError(
                f"The model's chat template does not put an answer directly after its generation prompt, but after "
                f"{self.answer_prefix[-60:]!r}. Use a model that answers without reasoning, such as an Instruct one."
            )
        return super().encode_answers(answers)


def _create_conversation(question: str, has_image: bool) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}] * has_image + [{"type": "text", "text": question}]}]
