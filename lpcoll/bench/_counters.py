"""The kernel's count of the bytes that an interface has sent: a check on lpcoll's own."""

from pathlib import Path

from lpcoll.bench._flags import UsageError

_SENT_BYTES_COLUMN = 8


def bytes_sent(interface: str) -> int:
    """Return the bytes sent on `interface` in this process's network namespace, headers too."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    table = {name.strip(): row for name, _, row in (line.partition(":") for line in lines)}
    if interface not in table:
        raise UsageError(f"--counters: no interface {interface!r}; there are {', '.join(table)}")
    return int(table[interface].split()[_SENT_BYTES_COLUMN])
