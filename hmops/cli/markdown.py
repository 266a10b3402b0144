"""Text from users, kernels and drivers, written so that Markdown shows it as it is."""

import re

# An underscore between two letters or digits is no markup, and most of our names have one.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")


def cell(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def code(text: str) -> str:
    """On one line."""
    text = " ".join(text.split())
    ticks, space = _more_ticks_than(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def code_block(*lines: str) -> str:
    text = "\n".join(lines)
    fence = _more_ticks_than(text, 3)
    return f"{fence}\n{text}\n{fence}"


def _more_ticks_than(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
