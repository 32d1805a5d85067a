"""Writes the prompt into a chat template, so that stock transformers and servers format inputs as in training."""

import json

from hf_debias.processing.prompt import split_prompt

_PREAMBLE_END = "{#- end of the hf_debias prompt -#}"
# Rewrites `messages` before the model's own template reads it. A user turn gets `before` ahead of its first text and
# `after` behind its last, each unless the text has it already: the rule of `Prompt.format_question`.
_PREAMBLE = """\
{%- set vqa = namespace(messages=[], content=[], text='', index=0) -%}
{%- if vqa_system and messages[0]['role'] != 'system' -%}
  {%- set vqa.messages = [{'role': 'system', 'content': [{'type': 'text', 'text': vqa_system}]}] -%}
{%- endif -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' and message['content'] is not string -%}
    {%- set vqa.content = [] -%}
    {%- set vqa.index = 0 -%}
    {%- set text_count = message['content'] | selectattr('type', 'equalto', 'text') | list | length -%}
    {%- for part in message['content'] -%}
      {%- if part['type'] == 'text' -%}
        {%- set vqa.index = vqa.index + 1 -%}
        {%- set vqa.text = part['text'] -%}
        {%- if vqa.index == 1 and not (vqa_before.strip() and part['text'].strip().startswith(vqa_before.strip())) -%}
          {%- set vqa.text = vqa_before ~ vqa.text -%}
        {%- endif -%}
        {%- if vqa.index == text_count
            and not (vqa_after.strip() and part['text'].strip().endswith(vqa_after.strip())) -%}
          {%- set vqa.text = vqa.text ~ vqa_after -%}
        {%- endif -%}
        {%- set vqa.content = vqa.content + [{'type': 'text', 'text': vqa.text}] -%}
      {%- else -%}
        {%- set vqa.content = vqa.content + [part] -%}
      {%- endif -%}
    {%- endfor -%}
    {%- set vqa.messages = vqa.messages + [{'role': 'user', 'content': vqa.content}] -%}
  {%- else -%}
    {%- set vqa.messages = vqa.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = vqa.messages -%}
"""


def add_prompt_to_template(chat_template: str, prompt: str, system_prompt: str | None = None) -> str:
    """Return a chat template that applies the prompt itself.

    Args:
        chat_template: The model's template. A prompt that this function added earlier is replaced.
        prompt: The user's turn, containing `{question}`.
        system_prompt: The system message of conversations that have none.

    Returns:
        The Jinja source of the new template.
    """
    before, after = split_prompt(prompt)
    values = {"vqa_before": before, "vqa_after": after, "vqa_system": system_prompt or ""}
    assignments = "".join(f"{{%- set {name} = {quote_for_jinja(text)} -%}}\n" for name, text in values.items())
    return assignments + _PREAMBLE + _PREAMBLE_END + chat_template.rpartition(_PREAMBLE_END)[2]


def quote_for_jinja(text: str) -> str:
    """Quote a string for a template.

    Args:
        text: Any text.

    Returns:
        A Jinja string literal whose value is `text`.
    """
    return json.dumps(text, ensure_ascii=False)
