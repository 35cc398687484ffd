"""Writes each verb's table of options into its page of the manual: python scripts/option_tables.py

The tables are made from the verbs' `Options` classes, as `help(sparkml.tune)` is. A test fails if one is out of date.
"""

import re
from pathlib import Path

from sparkml.config.sections import VERBS
from sparkml.options import Option, options_of

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- scripts/option_tables.py writes this table. -->\n"


def default_of(option: Option) -> str:
    """The cell for an option's default. It is empty where the option's own text says what happens without it."""
    if option.is_required:
        return "required"
    if option.default in (None, (), {}):
        return ""
    return f"`{option.default!r}`".replace("'", '"')


def page_with_table(verb: str) -> str:
    """The text of a verb's page, with its table as it should be."""
    rows = [f"| `{each.name}` | {default_of(each)} | {each.text} |" for each in options_of(VERBS[verb]).described()]
    table = "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows, ""])
    before, after = (DOCS / f"{verb}.md").read_text().split(MARK)
    return before + MARK + table + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    for name in VERBS:
        (DOCS / f"{name}.md").write_text(page_with_table(name))
