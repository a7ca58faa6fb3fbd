import argparse
import logging
import os
import secrets
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/fuzz", description="Compares random finalized programs with their sources."
    )
    parser.add_argument("--programs", type=int, default=5000, help="how many (default: 5000)")
    parser.add_argument("--seed", type=int, help="of the first program (default: a fresh one)")
    parser.add_argument("--no-shrink", action="store_true", help="print failures as they are")
    arguments = parser.parse_args()

    from .fuzzer import Fuzzer
    from .programs import Program

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    first = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    print(f"Seeds from {first}", flush=True)
    failed = 0
    with Fuzzer() as fuzzer:
        for seed in range(first, first + arguments.programs):
            findings = fuzzer.findings(Program.drawn(seed))
            failed += bool(findings)
            for each in findings:
                shown = each if arguments.no_shrink else fuzzer.shrunk(each)
                print(f"Seed {seed}, {shown}", flush=True)
    print(f"{failed} of {fuzzer.programs} programs differ, over {fuzzer.requests} requests.")
    if silent := fuzzer.silent_rules():
        print(f"These rules never fired: {', '.join(silent)}.")
    return int(bool(failed or silent))


if __name__ == "__main__":
    sys.exit(main())
