"""`python -m lpcoll.info --measure`: the links among all hosts of a job."""
