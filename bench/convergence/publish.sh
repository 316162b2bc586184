#!/bin/sh
# Repeats the whole study, prints its tables, and replaces results.jsonl: publish.sh [--plot FILE]
set -eu
here=$(dirname "$0")
results=$(mktemp)
trap 'rm -f "$results"' EXIT
python "$here/run.py" "$results" >&2
python "$here/report.py" "$results" "$@"
cat "$results" >"$here/results.jsonl"
