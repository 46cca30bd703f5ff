"""Keeps what people wrote as text."""

import re


def escape(text: str) -> str:
    """No markup, and no mention that would page someone."""
    plain = "".join(each if each.isprintable() else " " for each in text)
    return re.sub(r"[\\`*_\[\]<>|~&]", r"\\\g<0>", plain).replace("@", "@<!-- -->")
