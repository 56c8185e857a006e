"""Users' text, made safe to print."""

import re

# Our own messages indent every line but the first, so no file's name can pass for a line of ours.
_OWN_BREAK = re.compile(r"(\n+(?=  |\Z))")


def printable(text: str) -> str:
    """Spell out the characters that could drive a terminal, reorder a line, or fail to encode."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_message(message: str) -> str:
    """Apply `printable`, but keep the breaks before indented lines."""
    return "".join(part if number % 2 else printable(part) for number, part in enumerate(_OWN_BREAK.split(message)))
