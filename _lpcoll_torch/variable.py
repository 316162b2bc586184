"""What LPCOLL_COMPRESS does during `import torch`: check the value, and wait for signs of a job.

Launchers, DataLoader workers and compile workers come here too, and never show such a sign. torch
is not fully imported yet, so `lpcoll.torch` has to wait.
"""

import functools
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lpcoll._precision.setting import as_users_see, parse_setting


def switch_on(value: str) -> None:
    """Compress with this codec once there is a process group, or end the process if it is none."""
    try:
        codec = as_users_see(parse_setting(value))
    except ValueError as error:
        # torch would bury an exception under advice to switch off all its extensions.
        sys.exit(f"lpcoll: LPCOLL_COMPRESS: {error}")

    @functools.cache
    def job() -> Any:
        from lpcoll.torch._auto.start import start

        return start(codec)

    def note_training(*_: object) -> None:
        """A script that trains with no process group is owed the warning too."""
        if not torch.compiler.is_compiling():
            job().report.print_at_exit()

    on_step = register_optimizer_step_post_hook(note_training)
    if not torch.distributed.is_available():
        return

    # Not init_process_group(), which other modules of torch have imported by name already.
    c10d = torch.distributed.distributed_c10d
    update_default_group = c10d._update_default_pg

    @functools.wraps(update_default_group)
    def update(group: Any) -> None:
        on_step.remove()
        # First, since some of torch's modules keep the default group that their import finds.
        job().use_default_group(group)
        update_default_group(group)

    c10d._update_default_pg = update
