"""Text for reports: keeping other people's harmless, and counting in words."""


def printable(text: str) -> str:
    """With control characters spelled out, so that a kernel's name or message cannot steer a terminal.

    >>> printable("a\\x1b[2Jb")
    'a\\\\x1b[2Jb'
    """
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
