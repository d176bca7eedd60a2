"""Say which devices, kernels and versions are in use, and what to fix."""

import argparse

from jaxserve.cli.flags import positive

USAGE = "jaxserve doctor [--timeout SECONDS]"


def configure(parser: argparse.ArgumentParser) -> None:
    about = "How long each trial of JAX may take. Default: %(default)s."
    parser.add_argument("--timeout", type=positive, default=120, metavar="SECONDS", help=about)


def run(parsed: argparse.Namespace) -> int:
    from jaxserve.doctor.diagnosis import diagnose

    fixes: list[str] = []
    for finding in diagnose(parsed.timeout):
        print(f"{'FIX' if finding.fix else 'ok':<5}{finding.subject:<15}{finding.state}", flush=True)
        fixes += [finding.fix] * bool(finding.fix and finding.fix not in fixes)
    print("\nTo fix:" if fixes else "\nNothing to fix.", *(f"- {fix}" for fix in fixes), sep="\n")
    return 1 if fixes else 0
