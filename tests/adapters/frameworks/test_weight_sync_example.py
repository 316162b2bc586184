"""The example of WeightSync, with a real language model, which it downloads."""

import re

from adapter_jobs import EXAMPLES, under_torchrun


def test_two_workers_generate_and_end_with_the_trainers_bits():
    output = under_torchrun(3, EXAMPLES / "weight_sync.py", "--steps=2", "--tokens=3")
    megabytes = [float(size) for size in re.findall(r"version [23]: sent ([\d.]+) MB", output)]
    assert len(megabytes) == 2
    assert all(0 < size < 8 for size in megabytes)  # of 164
    samples = re.findall(r"worker (\d) at version (\d): .The weather today is", output)
    assert sorted(samples) == [("1", "1"), ("1", "2"), ("2", "1"), ("2", "2")]
    digests = re.findall(r"ends at version 3, SHA-256 (\w{16})", output)
    assert digests == digests[:1] * 3 != []
