"""Reading what one rank has traced of one communicator."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
PATTERN = "lpcoll-*-rank*.json"


class TraceError(Exception):
    """The trace cannot be read, or the result cannot be written."""


class Process(NamedTuple):
    host: str
    id: int
    key: int


class Phase(NamedTuple):
    name: str
    start: float
    end: float
    args: dict[str, Any]


@dataclass(slots=True)
class Span:
    """A collective, a send or a receive. Times are seconds on its rank's own clock."""

    name: str
    start: float
    end: float  # if it never ended, the last time that the trace has
    args: dict[str, Any]
    has_ended: bool = False
    phases: list[Phase] = field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        return self.has_ended and "error" not in self.args

    @property
    def arrival(self) -> float:
        """When its arrays were ready: on a GPU, that is after the call has started."""
        first = self.phases[0] if self.phases else None
        return first.end if first and first.name == "stream" else self.start

    def seconds(self, what: str) -> float:
        """Return the time for "wait", "codec", "elsewhere" or "outside"."""
        return 1e-9 * float(self.args.get(f"{what}_ns", 0))


@dataclass
class RankTrace:
    """All that one rank has written of one communicator."""

    communicator: str
    rank: int
    size: int
    process: Process
    unix_offset: float
    calls: dict[int, Span] = field(default_factory=dict)
    messages: dict[int, Span] = field(default_factory=dict)
    links: list[dict[str, Any]] = field(default_factory=list)
    clock: list[tuple[float, float]] = field(default_factory=list)  # times, and offsets to rank 0
    uncertainty: float = 0.0
    dropped: int = 0
    is_closed: bool = False  # else the rank was killed, or still runs
    first_time: float = float("inf")
    last_time: float = 0.0
    _running: Span | None = None

    def add(self, event: dict[str, Any]) -> None:
        """Take the next event. Some before it may be missing."""
        time, args, kind = 1e-6 * event["ts"], event["args"], (event["cat"], event["ph"])
        self.first_time, self.last_time = min(self.first_time, time), max(self.last_time, time)
        if kind == ("call", "B"):
            self._running = self.calls[args["call"]] = Span(event["name"], time, time, args)
        elif kind == ("call", "E"):
            self._running = None
            _end(self.calls.get(args["call"]), time, args)
        elif kind == ("phase", "X") and self._running:
            self._running.phases.append(
                Phase(event["name"], time, time + 1e-6 * event["dur"], args)
            )
        elif kind == ("message", "b"):
            self.messages[event["id"]] = Span(event["name"], time, time, args)
        elif kind == ("message", "e"):
            _end(self.messages.get(event["id"]), time, args)
        elif kind == ("link", "i"):
            self.links.append({**args, "call": next(reversed(self.calls), 0)})
        elif kind == ("clock", "i"):
            self.clock.append((time, 1e-9 * args["offset_ns"]))
            self.uncertainty = max(self.uncertainty, 1e-9 * args["uncertainty_ns"])
        elif kind == ("dropped", "i"):
            self.dropped += args["events"]

    def finish(self) -> None:
        """Keep only the calls whose ends are known, or that had not ended."""
        self.calls = {
            number: call
            for number, call in self.calls.items()
            if call.has_ended or (call is self._running and not self.is_closed)
        }
        if self.is_closed or self.dropped:
            self.messages = {key: span for key, span in self.messages.items() if span.has_ended}
        for span in self.spans():
            span.end = span.end if span.has_ended else self.last_time
        self.clock.sort()

    def spans(self) -> list[Span]:
        """Return its calls and messages."""
        return [*self.calls.values(), *self.messages.values()]


def _end(span: Span | None, time: float, args: dict[str, Any]) -> None:
    if span:
        span.end, span.has_ended = time, True
        span.args.update(args)


def _events(lines: Iterable[bytes]) -> Iterator[dict[str, Any] | None]:
    """Yield None for the closing bracket. A killed rank's last line may stop anywhere."""
    for line in lines:
        line = line.strip().removesuffix(b",")
        if line == b"]":
            yield None
        elif line.startswith(b"{"):
            try:
                yield json.loads(line)
            except ValueError:
                continue


def _read(path: Path, traces: dict[tuple[str, int], RankTrace]) -> bool:
    with path.open("rb") as lines:
        events = _events(lines)
        heading = next(events, None)
        if not heading or heading.get("name") != "lpcoll":
            return False
        about = heading["args"]
        if about["format"] > FORMAT:
            raise TraceError(
                f"{path} has format {about['format']}, and this lpcoll reads up to {FORMAT}; "
                "use the lpcoll that wrote it"
            )
        process = Process(about["host"], about["process"], about["process_key"])
        place = about["communicator"], about["rank"]
        new = RankTrace(*place, about["size"], process, 1e-9 * about["unix_offset_ns"])
        trace = traces.setdefault(place, new)
        trace.is_closed = False
        for event in events:
            if event is None:
                trace.is_closed = True
            else:
                trace.add(event)
    return True


def read_folder(folder: Path) -> tuple[list[RankTrace], list[Path]]:
    """Return the traces in a folder and below it, and the files that hold none."""
    if not folder.is_dir():
        raise TraceError(f"{folder} is no folder; give the one that LPCOLL_TRACE named")
    traces: dict[tuple[str, int], RankTrace] = {}
    unreadable = []
    # Of two copies, as from two visits to a host, the longer is the later.
    paths = {p.name: p for p in sorted(folder.rglob(PATTERN), key=lambda p: p.stat().st_size)}
    for _, path in sorted(paths.items()):  # ".earlier.json" comes before ".json"
        try:
            if not _read(path, traces):
                unreadable.append(path)
        except (KeyError, TypeError) as error:
            raise TraceError(f"{path} is not as lpcoll wrote it ({error!r})") from None
    if not traces:
        raise TraceError(
            f"{folder} holds no trace ({PATTERN}). Run the job with LPCOLL_TRACE set on every "
            "rank; each writes to its own host's folder"
        )
    for trace in traces.values():
        trace.finish()
    return list(traces.values()), unreadable
