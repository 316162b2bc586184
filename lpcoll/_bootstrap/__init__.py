"""How the ranks of a job first find each other."""
