"""NCCL's grammar for choosing devices: `[^][=]name[:port[:rail[:plane]]],...`."""

import re
from dataclasses import dataclass

_ENTRY = re.compile(r"(?P<modifiers>[\^=\s]*)(?P<name>[^:]*):?(?P<port>[^:]*).*", re.DOTALL)
_WELL_FORMED_ENTRY = re.compile(r"[\^=\s]*[\w.@+-]+(?::(?:-1|[0-9]*)(?::-?[0-9]*){0,2})?")


def _parse_port(text: str) -> int | None:
    """None for any port. NCCL uses atoi, which gives 0 for text that is not a number."""
    digits = re.match(r"\s*[+-]?[0-9]+", text)
    port = int(digits[0]) if digits else 0
    return port if text and port != -1 else None


@dataclass(frozen=True)
class NameFilter:
    """A leading `^` excludes and a leading `=` requires exact names, for the whole list."""

    entries: tuple[tuple[str, int | None], ...]
    exclude: bool
    exact: bool

    @classmethod
    def parse(cls, text: str | None, *, strict: bool = False) -> "NameFilter":
        """If `text` is None, the filter accepts every device.

        Like NCCL, this accepts any text, and a malformed entry such as `veth*` matches no device.
        With `strict`, it raises ValueError instead.
        """
        if text is None:
            return cls((), exclude=False, exact=False)
        entries: list[tuple[str, int | None]] = []
        modifiers: set[str] | None = None
        for item in filter(None, (item.strip(" \t'\"") for item in text.split(","))):
            if strict and not _WELL_FORMED_ENTRY.fullmatch(item):
                raise ValueError(f"{item!r} is not name or name:port; separate names with commas")
            match = _ENTRY.fullmatch(item)
            assert match
            name, entry_modifiers = match["name"], set(match["modifiers"]) & {"^", "="}
            if modifiers is None:
                modifiers = entry_modifiers
            if not entry_modifiers <= modifiers:
                if strict:
                    raise ValueError(
                        "^ and = apply to the whole list, so put them before its first name"
                    )
                name = match["modifiers"] + name
            port = _parse_port(match["port"])
            if name:
                entries.append((name, port))
        if strict and not entries:
            raise ValueError("expected at least one device name")
        return cls(tuple(entries), exclude="^" in (modifiers or ()), exact="=" in (modifiers or ()))

    def accepts(self, name: str, port: int | None = None) -> bool:
        # In NCCL an empty list matches every device.
        is_listed = not self.entries or any(
            (name == entry_name if self.exact else name.startswith(entry_name))
            and (port is None or entry_port in (None, port))
            for entry_name, entry_port in self.entries
        )
        return is_listed != self.exclude
