"""`hmops inspect`: list, replay or compare captures. The status is 1 if it finds a non-finite value or a difference."""

import argparse
import math
from dataclasses import replace

from hmops import diagnostics
from hmops.cli import UsageError, add_import_argument
from hmops.diagnostics._format import printable
from hmops.diagnostics._summary import table

_LEGEND = "input, kernel: captured from the run. replay: computed here, by the reference, from the captured inputs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a folder that hmops.diagnostics.capture wrote")
    parser.add_argument("other", nargs="?", help="a second capture, to compare the first with")
    add_import_argument(parser)
    parser.add_argument("--replay", action="store_true", help="rerun the calls on the reference, stage by stage")
    parser.add_argument("--call", type=int, metavar="INDEX", help="only this call; with --replay, show all its stages")
    parser.add_argument("--rank", type=int, help="only this rank")
    parser.add_argument("--workers", type=int, metavar="COUNT", help="the plan's workers (default: the device's)")
    parser.add_argument("--tolerance", type=float, help="relative to a row's largest value (default: as in check)")


def run(args: argparse.Namespace) -> int:
    if args.workers is not None and args.workers < 1:
        raise UsageError(f"--workers is {args.workers}, expected at least 1")
    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance is {args.tolerance}, expected a finite number from 0")
    if args.replay and args.other:
        raise UsageError("--replay takes one capture, not two")
    try:
        capture = _selected(diagnostics.load(args.folder), args.rank, args.call)
        return int(not (_compare(capture, args) if args.other else _examine(capture, args)))
    except (diagnostics.CaptureError, ImportError) as error:
        raise UsageError(error) from None


def _selected(capture: diagnostics.Capture, rank: int | None, index: int | None) -> diagnostics.Capture:
    if rank is not None and rank not in capture.endings:
        raise UsageError(printable(f"{capture.folder} has no rank {rank}"))
    calls = tuple(call for call in capture.calls if rank in (None, call.rank) and index in (None, call.index))
    if index is not None and not calls:
        raise UsageError(printable(f"{capture.folder} has no call {index}"))
    return replace(capture, calls=calls, endings={r: end for r, end in capture.endings.items() if rank in (None, r)})


def _compare(a: diagnostics.Capture, args: argparse.Namespace) -> bool:
    b = _selected(diagnostics.load(args.other), args.rank, None)
    comparison = diagnostics.compare(a, b, tolerance=args.tolerance)
    if args.call is not None:  # an index is A's; its partner in B may have another
        comparison = replace(comparison, only_in_b=())
    print(f"A: {a}\nB: {b}\nEvery value was captured from a run; nothing is replayed.\n\n{comparison}")
    return comparison.agrees


def _examine(capture: diagnostics.Capture, args: argparse.Namespace) -> bool:
    finding = diagnostics.first_nonfinite(capture, num_workers=args.workers)
    print(f"{capture}\n{_LEGEND}")
    agrees = True
    if args.replay:
        agrees = _replay(capture, args, finding.call if finding else None)
    else:
        for call in capture.calls:
            print(f"\n{call}\n{table(call.summaries())}")
    print(f"\n{finding or 'no non-finite value outside padding and masks'}")
    return agrees and not finding


def _replay(capture: diagnostics.Capture, args: argparse.Namespace, suspect: diagnostics.Call | None) -> bool:
    """Stages are shown for the calls that matter; one line is enough for the rest."""
    differing, skipped = [], 0
    print()
    for call in capture.calls:
        try:
            replayed = diagnostics.replay(call, tolerance=args.tolerance)
        except diagnostics.CaptureError as error:
            call.tensors()  # a damaged file ends the command; an op that cannot be replayed does not
            print(f"{call}: {error}")
            skipped += 1
            continue
        in_full = not replayed.agrees or call is suspect or args.call is not None
        print(f"\n{replayed}\n" if in_full else f"{call}: {replayed.verdict()}")
        if not replayed.agrees:
            differing.append(call)
    agreeing = len(capture.calls) - len(differing) - skipped
    print(f"\n{agreeing} of {len(capture.calls)} calls agree with the replay; {skipped} could not be replayed")
    if differing:
        print(f"first difference: {differing[0]}")
    return not (differing or skipped)
