"""`make check-gpu`. All but `sanitized.py` needs only Python's standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
