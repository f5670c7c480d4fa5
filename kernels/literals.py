"""Text as it is written into generated C++."""


def literal(text: str) -> str:
    """A string literal. Every byte that could mean something else is given in octal."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode()) + '"'
