"""The threads with which the cost model expects a codec to fill a link over verbs."""

import argparse

import scenario

from lpcoll.bench._model import Hardware, Link, Model

CODECS = ["exact", "bf16", "int8", "e4m3", "adaptive:bits=8", "int4", "adaptive:bits=4"]
LINKS = ["25gbit", "100gbit", "400gbit"]
HOSTS, VALUES, MOST_THREADS = 8, 10**9, 256


def cores_needed(codec: str, link: Link) -> str:
    """Return the least number with which the cores take no longer than the link."""
    for threads in range(1, MOST_THREADS):
        limits = Model(HOSTS, 1, VALUES, "auto", True, Hardware(threads)).limits(link, codec)
        if limits["cores"] <= limits["link"]:
            break
    worst = max(limits, key=limits.__getitem__)
    share = limits["link"] / limits[worst]
    return f"{threads}" if worst == "link" else f"{threads} ({share:.0%}: {worst})"


def main() -> None:
    """Print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = [
        [f"`{codec}`", *(cores_needed(codec, Link.parse(link)) for link in LINKS)]
        for codec in CODECS
    ]
    print(scenario.markdown(["Codec", *map(scenario.link_in_words, LINKS)], lines))
    print(f"\nPredicted, for {HOSTS} hosts with one rank each and a billion float32 values.")


if __name__ == "__main__":
    main()
