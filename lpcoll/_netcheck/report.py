"""Puts the measured paths into words."""

from collections.abc import Sequence
from pathlib import Path

from lpcoll._netcheck.verdict import Finding, Paths, judge
from lpcoll.bench._model import Link, format_rate

_MOST_ROWS, _MOST_FINDINGS = 16, 10
_SEND_BUFFERS = Path("/proc/sys/net/ipv4/tcp_wmem")


def describe(names: Sequence[str], streams: int, paths: Paths) -> str:
    """Return each host's figures, what is slower than the rest, and the link to declare."""
    verdict, pairs = judge(paths), len(names) * (len(names) - 1) // 2
    lines = [
        f"Links among {len(names)} hosts: {len(paths) // 2:,} of {pairs:,} pair{'s' * (pairs > 1)}"
        f" measured, with {streams} rank{'s' * (streams > 1)} of each host",
        *_table(names, paths),
        "",
        f"The usual link has {_rate(verdict.usual.bits_per_second)}, and a round trip of "
        f"{_time(verdict.usual.round_trip)}.",
        *_buffer_note(verdict.usual, streams),
    ]
    if not verdict.findings:
        return "\n".join([*lines, "None is slower than the rest.", "", _advice(verdict.usual)])

    lines.append("Slower than the rest:")
    lines += [f"  {_finding(names, each)}" for each in verdict.findings[:_MOST_FINDINGS]]
    if len(verdict.findings) > _MOST_FINDINGS:
        lines.append(f"  and {len(verdict.findings) - _MOST_FINDINGS} more")
    if len(names) == 2:
        lines.append("  It takes a third host to tell a host's own link from the path.")
    mended = f"The slowest link sets the pace. Once all are alike, declare {verdict.usual}."
    return "\n".join([*lines, "", _advice(verdict.slowest), mended])


def _table(names: Sequence[str], paths: Paths) -> list[str]:
    """A host's figures are those of its best paths. Of many hosts, it shows the slowest."""
    sends, receives = [0.0] * len(names), [0.0] * len(names)
    trips = [float("inf")] * len(names)
    for (a, b), (rate, trip) in paths.items():
        sends[a], receives[b] = max(sends[a], rate), max(receives[b], rate)
        trips[a], trips[b] = min(trips[a], trip), min(trips[b], trip)
    shown = sorted(range(len(names)), key=lambda h: min(sends[h], receives[h]))[:_MOST_ROWS]
    rows = [("Host", "Sends", "Receives", "Round trip")]
    rows += [
        (names[h], _rate(sends[h]), _rate(receives[h]), _time(trips[h])) for h in sorted(shown)
    ]
    width = max(len(row[0]) for row in rows)
    lines = [f"  {name:{width}}{''.join(f'{cell:>14}' for cell in cells)}" for name, *cells in rows]
    if len(names) > len(shown):
        lines.append(f"  and {len(names) - len(shown)} hosts that are no slower")
    return lines


def _buffer_note(link: Link, streams: int) -> list[str]:
    """A connection moves at most its buffer in a round trip, and part of that is overhead."""
    try:
        limit = int(_SEND_BUFFERS.read_text().split()[-1])
    except OSError:
        return []
    if link.bits_per_second / 8 * link.round_trip < streams * limit / 2:
        return []
    return [
        f"TCP's buffers of {limit / 2**20:.3g} MiB may be what limits that rate: raise the last "
        "values of net.ipv4.tcp_wmem and tcp_rmem, and measure again."
    ]


def _finding(names: Sequence[str], finding: Finding) -> str:
    host = names[finding.host]
    if finding.kind == "round trip":
        subject = f"the link of {host}"
        if finding.peer is not None:
            subject = f"the path between {host} and {names[finding.peer]}"
        return f"{subject} has a round trip of {_time(finding.value)}"
    if finding.peer is None:
        return f"the link of {host} {finding.kind} at {_rate(finding.value)}"
    return f"the path from {host} to {names[finding.peer]} carries {_rate(finding.value)}"


def _advice(link: Link) -> str:
    return f'Declare link="{link}", or LPCOLL_LINK={link}'


def _rate(bits_per_second: float) -> str:
    number, prefix = (text := format_rate(bits_per_second))[:-4], text[-4]
    return f"{number} {prefix if prefix == 'k' else prefix.upper()}bit/s"


def _time(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g} ms"
