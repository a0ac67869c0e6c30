"""Decodes lines of text."""

from pystorm.formats.records import Decoded, Decoder, misencoded


def split_lines(data: bytes, lone_cr: bool) -> list[bytes]:
    """Lines without their ends. `lone_cr`: a CR with no LF after it ends a line too."""
    if lone_cr:
        return data.splitlines()
    # Looking for one byte is much quicker than looking for two.
    lines = (data.replace(b"\r\n", b"\n") if b"\r" in data else data).split(b"\n")
    if not lines[-1]:
        lines.pop()
    return lines


class TextDecoder(Decoder):
    def __init__(self, encoding: str, lone_cr: bool) -> None:
        self._encoding = encoding
        self._lone_cr = lone_cr

    def decode(self, data: bytes, last: bool = True, one: bool = False) -> Decoded:
        try:
            text = data.decode(self._encoding)
        except UnicodeError:
            return self._decode_each(data)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
            text = text.replace("\r", "\n") if self._lone_cr else text
        lines = text.split("\n")
        if not lines[-1]:
            lines.pop()
        return Decoded([lines], [], len(data))

    def _decode_each(self, data: bytes) -> Decoded:
        lines, bad = [], []
        for number, line in enumerate(split_lines(data, self._lone_cr)):
            try:
                lines.append(line.decode(self._encoding))
            except UnicodeError:
                bad.append(misencoded(number, line, self._encoding))
        return Decoded([lines], bad, len(data))
