"""Benchmark lensjax against LENS. The published models require LENSJAX_REFERENCE."""

import argparse
from collections.abc import Callable

from benchmarks import functional, growth, interfaces, output_types, pytorch_peer, reading, training
from benchmarks.workloads import WORKLOADS

PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "training": lambda arguments: training.run_benchmark(
        arguments.lens, arguments.workload or list(WORKLOADS), include_pinned=arguments.pinned
    ),
    "pytorch": lambda arguments: pytorch_peer.run_benchmark(),
    "types": lambda arguments: output_types.run_benchmark(),
    "reading": lambda arguments: reading.run_benchmark(arguments.lens),
    "interfaces": lambda arguments: interfaces.run_benchmark(),
    "functional": lambda arguments: functional.run_benchmark(),
    "growth": lambda arguments: growth.run_benchmark(),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--part", action="append", choices=PARTS, help="run only this part (repeatable)"
    )
    parser.add_argument(
        "--workload",
        action="append",
        choices=WORKLOADS,
        help="train only this workload (repeatable)",
    )
    parser.add_argument(
        "--lens",
        action="append",
        default=[],
        metavar="COMMAND",
        help="the command that runs LENS (repeatable; the fastest is reported)",
    )
    parser.add_argument(
        "--no-pinned",
        action="store_false",
        dest="pinned",
        help="skip the one-core measurements of the training part",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    for part in arguments.part or (["training"] if arguments.workload else PARTS):
        print(f"\n## {part}\n", flush=True)
        try:
            PARTS[part](arguments)
        except FileNotFoundError as error:
            print(f"Skipped: {error}.")


if __name__ == "__main__":
    main()
