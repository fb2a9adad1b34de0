"""What the API page needs beyond mkdocstrings: the table of settings, and examples set as code."""

import re
from dataclasses import fields
from typing import Any

import griffe

from fedrobust.settings import Settings

DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    """Markdown would read `>>>` as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fill in the settings from the fields that also make the command's flags."""
    rows = ["| setting | default | meaning | choices |", "|---|---|---|---|"]
    for setting in fields(Settings):
        meaning, choices = setting.metadata["help"], ", ".join(setting.metadata.get("choices", ()))
        rows.append(f"| `{setting.name}` | `{setting.default}` | {meaning} | {choices} |")
    return markdown.replace("<!-- settings -->", "\n".join(rows))
