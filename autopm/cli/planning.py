"""The commands `autopm plan` and `autopm check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from autopm.api import plans, ranking
from autopm.api.parallel import on_mesh
from autopm.api.validation import validate
from autopm.cli import targets, values
from autopm.cli.targets import Job
from autopm.cli.values import UsageError
from autopm.driver import review
from planner.ir.findings import Finding
from planner.sharding.hardware import PRESETS
from planner.sharding.mesh import ProcessMesh
from planner.words import counted, in_bytes, printable

T = TypeVar("T")
BAD_ANNOTATION, FAILURE = 1, 2
# The user is told about --x64 if it produces these types and multiplies the peak memory by at least this much.
WIDE_TYPES, NOTABLE_GROWTH = ("float64", "complex128"), 1.25


def add_commands(commands: Any) -> None:
    about = "show what a function will hold and send on each device; needs no devices"
    plan = commands.add_parser("plan", help=about, description=about)
    plan.set_defaults(run=_reporting_errors(run_plan))
    _add_options(
        plan, "FILE.py:FUNCTION, MODULE:FUNCTION, or a plan file to read", "rank the mesh shapes of N devices"
    )
    about = "report every fault in a function's annotations; exits with 1 on an error"
    check = commands.add_parser("check", help=about, description=about)
    check.set_defaults(run=_reporting_errors(run_check))
    _add_options(check, "FILE.py:FUNCTION or MODULE:FUNCTION", "check on the squarest mesh of N devices")
    for parser, what in ((plan, "plan"), (check, "findings")):
        parser.add_argument("--ops", action="store_true", help="print the distribution of every op too")
        for flag, default, text in (
            ("--json", "-", f"write the {what} as JSON; without FILE, print it"),
            ("--html", "plan.html", "write the plan as a web page; without FILE, to plan.html"),
            ("--dot", "-", "write the plan for Graphviz; without FILE, print it"),
        ):
            parser.add_argument(flag, nargs="?", const=default, metavar="FILE", help=text)


def _add_options(parser: argparse.ArgumentParser, target: str, devices: str) -> None:
    parser.add_argument("target", help=target)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--mesh", type=values.mesh, help="the mesh's shape, such as 8x8, 8,8 or x=8,y=8")
    where.add_argument("--devices", type=values.devices, metavar="N", help=devices)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("-n", type=values.count, metavar="N", help="FUNCTION(N) returns (function, arguments)")
    what.add_argument(
        "--arg",
        type=values.argument,
        action="append",
        default=[],
        metavar="TYPE",
        help="once for each argument of a plain FUNCTION: f32[64,64,64], 64x64x64, key, 0.5 or name=i32[]",
    )
    parser.add_argument("--halo", type=values.halo, help="auto, 16, or one for each dimension as in 16,16,0")
    parser.add_argument("--reach", type=values.reach, help="the rms displacement along an axis, in cells")
    parser.add_argument(
        "--memory-limit", type=values.memory, metavar="SIZE", help="the memory of one device, such as 80GiB"
    )
    parser.add_argument(
        "--hardware", choices=PRESETS, help="estimate the time on these GPUs, and plan for their links"
    )
    parser.add_argument("--x64", action="store_true", help="switch on JAX's 64-bit types")


def _reporting_errors(command: Callable[[argparse.Namespace], int]) -> Callable[[argparse.Namespace], int]:
    """Wraps a command, so that `--x64` applies to it and its exceptions become messages and exit statuses."""

    def run(options: argparse.Namespace) -> int:
        _check_outputs(options)
        try:
            with warnings.catch_warnings(), jax.enable_x64(True) if options.x64 else contextlib.nullcontext():
                warnings.simplefilter("ignore", review.PlanWarning)  # they are printed as findings
                return command(options)
        except (UsageError, BrokenPipeError):
            raise
        except (review.AnnotationError, review.ReplicationError) as error:
            print(error, file=sys.stderr)
            return BAD_ANNOTATION
        except MemoryError:
            raise UsageError(
                f"{options.target} ran out of memory. Make its large arrays with jax.numpy rather than NumPy, "
                "or give jax.ShapeDtypeStructs as arguments."
            ) from None
        except Exception:  # this comes from the user's own code, so the traceback is the most helpful message
            traceback.print_exc()
            return FAILURE

    return run


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuses output paths that clash or cannot be written. It runs before planning, which may take a while."""
    paths = [path for path in (options.json, options.html, options.dot) if path is not None]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise UsageError("Give --json, --html and --dot a file each.")
    for path in paths:
        if path.endswith(".py") or os.path.realpath(path) == os.path.realpath(options.target):
            raise UsageError(f"Will not write over {path}. Give the output a file of its own.")
        if not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise UsageError(f"Cannot write {path!r}: give the name of a file in a folder that exists.")


def _with_job(options: argparse.Namespace, use: Callable[[Job], T]) -> T:
    """Loads the function that the command line names, and returns `use(job)`."""
    if options.mesh is None and options.devices is None and targets.names_a_function(options.target):
        raise UsageError("Give --mesh, as in --mesh 8x8, or --devices, as in --devices 64.")
    # What the user's code prints must not end up inside an export.
    with contextlib.redirect_stdout(sys.stderr if _prints_export(options) else sys.stdout):
        return targets.with_job(options.target, options.n, options.arg, use)


def _prints_export(options: argparse.Namespace) -> bool:
    """Whether an export goes to standard output. All other text must then go to standard error."""
    return "-" in (options.json, options.html, options.dot)


def _parallel(job: Job, options: argparse.Namespace, insists: bool = False) -> Any:
    """The job's function, parallelised with the mesh and the options of the command line."""
    mesh = options.mesh or ranking.shapes_for(options.devices)[0]
    mesh = ProcessMesh(mesh.shape, mesh.axis_names, hardware=options.hardware)
    limit = {"memory_limit": options.memory_limit} if options.memory_limit else {}
    return on_mesh(job.fn, mesh, options.halo, options.reach, insists=insists, **limit)


def _x64_advice(options: argparse.Namespace, plan: plans.Plan) -> list[str]:
    """A paragraph on the memory that `--x64` costs, or none if it makes little difference."""
    if not options.x64 or not any(tensor.dtype in WIDE_TYPES for op in plan.ops for tensor in op.outputs):
        return []
    try:
        with jax.enable_x64(False):
            narrow = _with_job(
                options, lambda job: on_mesh(_parallel(job, options), plan.mesh).plan(*job.args, **job.kwargs)
            )
    except (OverflowError, UsageError):
        return ["With --x64, arrays that are made without a dtype are float64. Make them float32 to halve them."]
    if plan.peak_bytes < NOTABLE_GROWTH * narrow.peak_bytes:
        return []
    return [
        f"--x64 makes arrays float64, so a device needs {in_bytes(plan.peak_bytes)} rather than "
        f"{in_bytes(narrow.peak_bytes)}. Leave it out, or make them float32."
    ]


def run_plan(options: argparse.Namespace) -> int:
    """Prints the plan of a function or a plan file. With `--devices`, it first ranks the possible meshes."""
    paragraphs, limit = [], options.memory_limit
    if not targets.names_a_function(options.target) and not options.target.endswith(".py"):
        plan = _read_plan(options)
    elif options.devices:
        ranked = _with_job(
            options,
            lambda job: ranking.rank_meshes(
                _parallel(job, options), options.devices, *job.args, memory_limit=limit, **job.kwargs
            ),
        )
        plan, paragraphs = ranked[0].plan, [str(ranked)]
    else:
        plan = _with_job(options, lambda job: _parallel(job, options).plan(*job.args, **job.kwargs))
    paragraphs += [str(plan), *(_x64_advice(options, plan) if targets.names_a_function(options.target) else ())]
    if limit:
        paragraphs.append(
            f"It {'fits' if plan.peak_bytes <= limit else 'does not fit'} in {in_bytes(limit)} a device."
        )
    _report(options, paragraphs, plan, plan.to_json)
    return 0


def _read_plan(options: argparse.Namespace) -> plans.Plan:
    if not os.path.exists(options.target):
        raise UsageError(f"There is no plan file {options.target}. To plan a function, write FILE.py:FUNCTION.")
    if (
        options.mesh
        or options.devices
        or options.n
        or options.arg
        or {options.halo, options.reach, options.hardware} != {None}
    ):
        raise UsageError(f"{options.target} is read as a finished plan. To plan anew, give FILE.py:FUNCTION.")
    try:
        return plans.load_plan(options.target)
    except OSError as error:
        raise UsageError(f"Cannot read {options.target}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def run_check(options: argparse.Namespace) -> int:
    """Prints every error and warning about a function's annotations."""

    def check(job: Job) -> tuple[Sequence[Finding], plans.Plan | None]:
        run = _parallel(job, options, insists=True)
        findings = validate(run, None, *job.args, **job.kwargs)
        wanted = (options.ops or options.html or options.dot) and all(f.severity != "error" for f in findings)
        return findings, run.plan(*job.args, **job.kwargs) if wanted else None

    findings, plan = _with_job(options, check)
    errors = sum(finding.severity == "error" for finding in findings)
    lines = [printable(f"{finding.severity}: {finding}") for finding in findings]
    lines.append(f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}.")
    rows = [{**dataclasses.asdict(f), "source": f.source._asdict()} for f in findings]
    _report(options, ["\n".join(lines)], plan, lambda: json.dumps(rows, indent=1) + "\n")
    return BAD_ANNOTATION if errors else 0


def _report(
    options: argparse.Namespace, paragraphs: list[str], plan: plans.Plan | None, as_json: Callable[[], str]
) -> None:
    """Writes the requested exports, and then prints the paragraphs."""
    exports = [(options.json, as_json)]
    if plan:
        exports += [(options.html, plan.to_html), (options.dot, plan.to_dot)]
        paragraphs = [*paragraphs, *map(str, plan.ops if options.ops else ())]
    for path, export in exports:
        if path == "-":
            sys.stdout.write(export())
        elif path:
            try:
                plans.saved(export(), path)
            except OSError as error:
                raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
            paragraphs.append(f"Wrote {printable(path)}.")
    print("\n\n".join(paragraphs), file=sys.stderr if _prints_export(options) else sys.stdout)
