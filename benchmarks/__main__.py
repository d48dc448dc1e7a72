"""Run the benchmarks and print a Markdown table. A topic is a module ``bench_TOPIC`` with `run_benchmarks(quick)`."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

TOPICS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def print_topic_rows(topic, quick):
    for row in importlib.import_module(f"benchmarks.bench_{topic}").run_benchmarks(quick):
        status = {None: "", True: "met", False: "**missed**"}[None if row.is_met is None else bool(row.is_met)]
        peak_memory = "" if row.peak_bytes is None else f"{row.peak_bytes / 1e9:.2f} GB"
        print(f"| {row.label} | {row.measured} | {row.target} | {status} | {peak_memory} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"default: all of {', '.join(TOPICS)}")
    parser.add_argument("--quick", action="store_true", help="small inputs, to check that the rows run")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown_topics := set(options.topics) - set(TOPICS):
        parser.error(f"unknown topics: {', '.join(unknown_topics)}")
    if options.in_process:
        return print_topic_rows(options.topics[0], options.quick)
    print("| work | measured | target | | peak memory |\n|---|---|---|---|---|", flush=True)
    # Run each topic in a separate process, so that its peak memory excludes that of earlier topics.
    command = [sys.executable, "-m", "benchmarks", "--in-process", *["--quick"] * options.quick]
    return max(subprocess.run([*command, topic]).returncode != 0 for topic in options.topics or TOPICS)


if __name__ == "__main__":
    sys.exit(main())
