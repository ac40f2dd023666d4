"""Text that came from a file, made safe to show."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, as `repr` does."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
