"""A file's records -> its prompts. A log may hold other records too, which are left out and counted."""

from dataclasses import replace
from typing import Any

from gates.common.errors import InputError
from gates.prompts.documents import Records
from gates.prompts.keys import SYSTEM_KEYS, TEMPLATE_KEYS, key_of, listed
from gates.prompts.logs import at_column, is_completion, request_in
from gates.prompts.records import read_record
from gates.prompts.release_0_1 import read_as_in_0_1
from gates.prompts.request import Request
from gates.prompts.source import MAX_PROMPTS, NoPrompt, Source, only_text_note
from gates.prompts.values import is_absent


def take_entries(records: Records, count: int, source: Source) -> list[Request]:
    """The first `count`, or all if there are fewer. No record after the last is looked at."""
    entries: list[Request] = []
    only_text: list[InputError] = []
    skipped: list[InputError] = []
    is_log = False
    for number, (where, record) in enumerate(records, 1):
        if number > MAX_PROMPTS and skipped:
            raise InputError(
                f"{source.name} holds more than the limit of {MAX_PROMPTS:,} records. Take the first N "
                f"prompts with prompts.limit=N. Some records have none: {skipped[0]}"
            )
        earlier = read_as_in_0_1(record, where, source)
        try:
            entry, is_request = _read(record, where, source)
            entries.append(entry if earlier == entry else replace(entry, in_0_1=earlier))
            is_log |= is_request
        except InputError as error:
            if earlier is not None:
                entries.append(earlier)
                only_text.append(error)
            elif isinstance(error, NoPrompt):
                skipped.append(error.with_traceback(None))
            else:
                raise
        if len(entries) == count:
            break
    if skipped and entries and is_log:
        source.note(
            f"{len(skipped):,} of its records hold no prompt of plain text and are left out. "
            f"The first: {skipped[0]}"
        )
    elif skipped:
        raise skipped[0]
    if only_text:
        source.notes.append(only_text_note(only_text))
    return entries


def _read(record: Any, where: str, source: Source) -> tuple[Request, bool]:
    """The entry, and whether it is a logged request: nested in its record, or addressed to a model."""
    if not isinstance(record, dict):
        return read_record(record, where, source), False
    column = source.settings.column
    if column is not None and (reached := at_column(record, column)):
        request, name = reached
        source = replace(source, settings=replace(source.settings, column=None))
    else:
        request, name = request_in(record, where, source), None
    entry = read_record(request, where, source, name)
    outside = [key for key in record if request is not record and key_of(key) in SYSTEM_KEYS + TEMPLATE_KEYS]
    if outside := [key for key in outside if not is_absent(record[key]) and record[key] != request.get(key)]:
        source.note(f"what stands outside the request is left out: {listed(outside)}.")
    if entry.text is not None and is_completion(record):
        entry = replace(entry, chat=False)
    return entry, request is not record or "model" in record
