"""Text that a model wrote, or that quotes it, made safe to print and to store."""

MOST_FAULT_CHARACTERS = 2_500


def printable(text: str) -> str:
    """Spaces for what could drive a terminal, hide code from a reader or fail to encode. Lines and tabs stay."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text.translate({ord(one): " " for one in set(text) if not (one.isprintable() or one in "\n\t")})


def cut(text: str, most: int) -> str:
    """Its start and its end, if it is longer."""
    return text if len(text) <= most else f"{text[: most * 2 // 3]}\n[...]\n{text[-most // 3 :]}"


def shown(fault: str) -> str:
    """A fault can quote any string of a kernel."""
    return printable(cut(fault, MOST_FAULT_CHARACTERS - 10))


def without_thinking(reply: str) -> str:
    """Some servers leave a model's reasoning in its reply, and some drop only the opening tag."""
    return reply.rpartition("</think>")[2]
