"""Conversion of LLaVA-style conversations to one row per question."""

import logging
import re
from typing import Any

from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.readers.cells import CellError, parse_cell_text, unpack_list
from hf_debias.data.readers.rows import Rows
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)

_IMAGE_MARKER = re.compile(r"(?<!\s)\s*<image>\s*|<image>\s*")
_SPEAKERS = {"human": "user", "user": "user", "gpt": "model", "assistant": "model", "system": "system"}


def flatten_conversations(rows: Rows, options: ReadOptions) -> Rows:
    """Expand a `conversations` or `messages` column into `question` and `answer` columns.

    Args:
        rows: The raw rows.
        options: Provides `columns` and `independent_turns`.

    Returns:
        One row per question, or `rows` unchanged if it has a question column or no conversations.
    """
    header, headers_by_role = rows.find_header("conversations", "messages"), options.columns.match_headers(rows.columns)
    if header is None or "question" in headers_by_role:
        return rows
    turns = rows.parse_column(header, _parse_turns)
    if system_prompt_count := sum(any(speaker == "system" for speaker, _ in conversation) for conversation in turns):
        logger.warning(
            "%s: %d system prompts are ignored; the model's prompt is used.", rows.source, system_prompt_count
        )
    exchanges = [
        _pair_turns(conversation, rows.get_location(row_index)) for row_index, conversation in enumerate(turns)
    ]
    multi_turn_index = next((row_index for row_index, pairs in enumerate(exchanges) if len(pairs) > 1), None)
    if multi_turn_index is not None and not options.independent_turns:
        raise UserError(
            f"{rows.get_location(multi_turn_index)}: the conversation has {len(exchanges[multi_turn_index])} "
            "questions, and a later one may refer to an earlier one. If all are self-contained, pass "
            f"{format_option('independent_turns', True)}."
        )
    flattened_rows = rows.select_rows(row_index for row_index, pairs in enumerate(exchanges) for _ in pairs)
    for unused_header in [header, *headers_by_role.get("answer", [])]:
        del flattened_rows.columns[unused_header]
    flattened_rows.columns["question"] = [question for pairs in exchanges for question, _ in pairs]
    flattened_rows.columns["answer"] = [answer for pairs in exchanges for _, answer in pairs]
    if multi_turn_index is not None and "question_id" in headers_by_role:
        ids = zip(rows.parse_column(headers_by_role["question_id"][0], parse_cell_text), exchanges, strict=True)
        flattened_rows.columns[headers_by_role["question_id"][0]] = [
            f"{conversation_id}-{turn_index}" for conversation_id, pairs in ids for turn_index in range(len(pairs))
        ]
    return flattened_rows


def _parse_turns(conversation: Any) -> list[tuple[str, str]]:
    conversation = unpack_list(conversation) or []
    if not isinstance(conversation, list) or not all(isinstance(turn, dict) for turn in conversation):
        raise CellError('is not a list of turns such as {"from": "human", "value": "What is this?"}')
    turns = []
    for turn in conversation:
        speaker, content = parse_cell_text(turn.get("from", turn.get("role"))), turn.get("value", turn.get("content"))
        if speaker.lower() not in _SPEAKERS:
            raise CellError(f"has a turn from {speaker!r}. The valid speakers are: {', '.join(_SPEAKERS)}")
        content_items = content if isinstance(content, list) else [content]
        texts = [parse_cell_text(item.get("text") if isinstance(item, dict) else item) for item in content_items]
        turns.append((_SPEAKERS[speaker.lower()], " ".join(filter(None, texts))))
    return turns


def _pair_turns(turns: list[tuple[str, str]], origin: str) -> list[tuple[str, str]]:
    dialog_turns = [turn for turn in turns if turn[0] != "system"]
    if any(speaker != ("user", "model")[index % 2] for index, (speaker, _) in enumerate(dialog_turns)):
        raise UserError(f"{origin}: the turns do not alternate between question and answer. Correct the record.")
    # The last question may have no answer. An empty conversation remains a row, which validation reports.
    texts = [text for _, text in dialog_turns] or [""]
    questions = [_IMAGE_MARKER.sub(" ", text) for text in texts[::2]]
    return list(zip(questions, [*texts[1::2], ""], strict=False))
