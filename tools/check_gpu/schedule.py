"""Runs stages one after another, each to its deadline, whatever became of those before it."""

import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import process
from .machine import Need


class Figure(NamedTuple):
    """A measured ratio, and the least that it is meant to reach."""

    what: str
    ratio: float
    goal: float | None = None


class StageError(Exception):
    """A stage's commands ended well, but their output shows a failure."""


@dataclass(frozen=True)
class Stage:
    """`read` gets the output of the last command. `share` is of the time, against the others'."""

    name: str
    share: float
    commands: Sequence[Sequence[str]]
    needs: Sequence[Need] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    read: Callable[[str], list[Figure]] = lambda output: []
    essential: bool = False  # no later stage can run if it fails


@dataclass
class Result:
    """What became of a stage."""

    name: str
    problem: str | None = None
    seconds: float = 0.0
    output: str = ""
    figures: list[Figure] = field(default_factory=list)


def run_all(
    stages: Sequence[Stage], missing: Mapping[Need, str], seconds: float
) -> Iterator[Result]:
    """Run the stages within `seconds`. Time that one leaves unused goes to the next.

    An essential stage may go on until half time, at the cost of those that follow it.
    """
    deadline = time.monotonic()
    half_time = deadline + seconds / 2
    unit = seconds / sum(stage.share for stage in stages)
    obstacle = None
    for stage in stages:
        deadline += stage.share * unit
        lacking = [need.value for need in stage.needs if need in missing]
        if lacking or obstacle:
            reason = obstacle or f"it needs {', '.join(lacking)}"
            result = Result(stage.name, f"not run: {reason}")
        else:
            result = _run(stage, max(deadline, half_time) if stage.essential else deadline)
        if result.problem and stage.essential and not obstacle:
            obstacle = f"it needs the stage {stage.name}"
        yield result


def _run(stage: Stage, deadline: float) -> Result:
    start, result = time.monotonic(), Result(stage.name)
    for command in stage.commands:
        status, output = process.run(command, deadline - time.monotonic(), stage.variables)
        result.output += f"$ {shlex.join(command)}\n{output}"
        if status is None:
            result.problem = f"timed out at its limit of {deadline - start:.0f} s"
        elif status:
            result.problem = f"failed with status {status}"
        if result.problem:
            break
    else:
        try:
            result.figures = stage.read(output)
        except StageError as error:
            result.problem = f"failed: {error}"
        except (OSError, ValueError, LookupError) as error:
            result.problem = f"failed: its results cannot be read ({error!r})"
    result.seconds = time.monotonic() - start
    return result
