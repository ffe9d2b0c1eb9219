"""Time anysolve beside its peers, on whatever devices are present, checking every answer."""

import argparse
import json
from pathlib import Path

from . import pages
from .harness import machine
from .suites import SUITES, run_alone


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument(
        "--json", type=Path, help="also write the results here, keeping other suites'"
    )
    parser.add_argument(
        "--docs", action="store_true", help="rewrite the manual's figures with the results"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    print(machine())
    results = (
        json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    )
    for name in arguments.suites or SUITES:
        if reports := run_alone(name):
            results[name] = {"machine": machine(), "reports": reports}
        else:
            print(f"\n## {name}: skipped, for want of its device or its peer")
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.docs:
        pages.write(results)


if __name__ == "__main__":
    main()
