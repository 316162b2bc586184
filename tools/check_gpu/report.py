"""The report, in Markdown, and the parts of it that the terminal shows."""

from collections.abc import Iterable, Sequence

from .machine import Machine
from .schedule import Figure, Result


def of_machine(machine: Machine) -> str:
    """Return what the machine has, and then what it lacks."""
    facts = [f"- {name}: {fact}" for name, fact in machine.facts.items()]
    missing = [f"- **MISSING {need.value}**: {why}." for need, why in machine.missing.items()]
    return "\n".join([*facts, *missing])


def of_stage(result: Result) -> str:
    """Return one line."""
    verdict = f"**{result.problem}**" if result.problem else "passed"
    return f"- {result.name}: {verdict}" + f" ({result.seconds:.0f} s)" * bool(result.output)


def of_figures(results: Iterable[Result]) -> str:
    """Return a line for each ratio that was measured."""
    lines = [_of_figure(figure) for result in results for figure in result.figures]
    return "\n".join(lines) or "Nothing was measured."


def _of_figure(figure: Figure) -> str:
    if figure.goal is None:
        return f"- {figure.what}: {figure.ratio:.2f} times"
    verdict = "meets" if figure.ratio >= figure.goal else "is BELOW"
    return f"- {figure.what}: {figure.ratio:.1%}, which {verdict} the goal of {figure.goal:.0%}"


def verdict(results: Sequence[Result], stage_count: int) -> str:
    """Return one sentence on the whole run."""
    passed = sum(not result.problem for result in results)
    if passed == stage_count:
        return f"PASSED: all {stage_count} stages."
    unfinished = " The run did not finish." * (len(results) < stage_count)
    return f"FAILED: {passed} of {stage_count} stages passed.{unfinished}"


def whole(machine: Machine, results: Sequence[Result], stage_count: int) -> str:
    """Return the report."""
    parts = [
        f"# lpcoll: make check-gpu\n\n{verdict(results, stage_count)}",
        f"## Machine\n\n{of_machine(machine)}",
        "## Stages\n\n" + "\n".join(map(of_stage, results)),
        f"## Speed\n\n{of_figures(results)}",
        *(f"## Output of {r.name}\n\n````\n{r.output.rstrip()}\n````" for r in results if r.output),
    ]
    return "\n\n".join(parts) + "\n"
