"""`make gpu-check`: build, test, sanitise and time the CUDA rungs, with no network.

Usage: gpu_check.py RESULTS.json
Each step is a process of its own, because a kernel that faults takes its CUDA context with it. A
GPU may be had only for minutes, so the steps that tell most come first, and each is saved at once.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ON_DEVICE = "tests/optimized/gpu/test_on_device.py"
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"
# The seconds from the start by which each phase must end, so that a hang cannot pass 8 minutes.
BUILT_BY, TRIED_BY, TIMED_BY, TESTED_BY = 120, 200, 340, 470
FIRST_TESTS = "test_small_cases", "test_a_full_gpu"  # whether each rung works at all
PRINT_JSON = "instructions", "benchmark", "sweep"
STARTED = time.monotonic()
RUNNING = set()  # the processes of the steps that are under way


def step(name, deadline, *command):
    began = time.monotonic()
    # `timeout` ends the command's children too, and leaves us what they had printed.
    limit = "timeout", "--signal=KILL", f"{max(STARTED + deadline - began, 1):.0f}"
    done = run(*limit, *command)
    result = {"ok": done.returncode == 0, "output": done.stdout + done.stderr}
    if name in PRINT_JSON:
        with contextlib.suppress(ValueError):
            result |= {"data": json.loads(done.stdout), "output": done.stderr}
    seconds, verdict = round(time.monotonic() - began, 1), verdict_of(done, deadline)
    print(f"{verdict:<11} {seconds:5} s  {name}", flush=True)
    result |= {"seconds": seconds, "status": done.returncode, "verdict": verdict}
    return {"name": name, **result}


def run(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, errors="replace", **pipes) as process:
        RUNNING.add(process)
        printed = process.communicate()
        RUNNING.remove(process)
    return subprocess.CompletedProcess(command, process.returncode, *printed)


def stop(site, signal_number, _):
    """Ctrl-C does not reach what `timeout` runs, which would keep the GPU until its deadline."""
    shutil.rmtree(site, ignore_errors=True)
    for process in list(RUNNING):
        process.terminate()  # `timeout` passes it on
    os._exit(128 + signal_number)  # at once, before a thread starts another step


def verdict_of(done, deadline):
    """A test that was skipped has shown nothing, and one that was ended need not be wrong."""
    if done.returncode == 0:
        return "skipped" if re.search(r"^1 skipped\b", done.stdout, re.MULTILINE) else "passed"
    was_ended = done.returncode == -signal.SIGKILL and time.monotonic() > STARTED + deadline - 1
    return "out of time" if was_ended else "FAILED"


def timing(name, results, *command):
    """A step that saves each case beside the results, so that being ended loses only the last."""
    so_far = results.with_name(f"{results.stem}.{name}.json")
    so_far.unlink(missing_ok=True)
    timed = step(name, TIMED_BY, *command, "--save", str(so_far))
    if so_far.exists():
        timed.setdefault("data", json.loads(so_far.read_text(encoding="utf-8")))
        so_far.unlink()
    return timed


def steps(site, results):
    offline = "--no-build-isolation", "--no-deps", "--no-index", "--target", site
    yield (built := step("build", BUILT_BY, sys.executable, "-m", "pip", "install", *offline, "."))
    if not built["ok"]:
        return
    yield (listed := step("find the GPU", TRIED_BY, *PYTEST, "--collect-only", ON_DEVICE))
    if not listed["ok"]:  # with no GPU there is nothing to collect
        return

    # A warning's line starts with the file's name too.
    tests = [line for line in listed["output"].splitlines() if line.startswith(f"{ON_DEVICE}::")]
    jobs = {test.partition("::")[2]: (*PYTEST, test) for test in tests}
    first = {name: jobs.pop(name) for name in list(jobs) if name.startswith(FIRST_TESTS)}
    compare = sys.executable, "-P", "tests/support/gpu/compare_instructions.py"
    sound = []
    for tested in in_parallel({**first, "instructions": compare}, TRIED_BY):
        yield tested
        if tested["verdict"] == "passed":
            sound += re.findall(r"^test_a_full_gpu\w*\[(.+)\]", tested["name"])

    # These need the GPU to themselves. A rung that faults would take the others' figures with it.
    benchmark = sys.executable, "-m", "attnladder.bench.gpu", *sorted(sound)
    yield timing("benchmark", results, *benchmark)
    yield timing("sweep", results, *benchmark, "--sweep")

    for test in [name for name in first if name.startswith("test_small_cases")]:
        for tool in "memcheck", "racecheck":
            sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"
            sanitizer += "--report-api-errors", "no"  # libraries probe with calls that may fail
            jobs[f"{tool} {test}"] = *sanitizer, *first[test]
    yield from in_parallel(jobs, TESTED_BY)


def in_parallel(commands, deadline):
    """Each step as soon as it ends, so that a slow one holds back no other's result."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        started = [pool.submit(step, name, deadline, *each) for name, each in commands.items()]
        yield from (future.result() for future in as_completed(started))


def main(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    done = []
    with tempfile.TemporaryDirectory() as site:
        for each in signal.SIGINT, signal.SIGTERM:
            signal.signal(each, partial(stop, site))
        os.environ["PYTHONPATH"] = os.pathsep.join([site, *filter(None, [os.getenv("PYTHONPATH")])])
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        for finished in steps(site, path.resolve()):
            done.append(finished)
            ok, seconds = all(each["ok"] for each in done), round(time.monotonic() - STARTED)
            results = {"version": 1, "ok": ok, "seconds": seconds, "steps": done}
            draft = path.with_name(f"{path.name}.draft")  # so that being cut off loses nothing
            draft.write_text(json.dumps(results, indent=2), encoding="utf-8")
            draft.replace(path)
    print(f"{'All passed' if ok else 'Some failed'} in {seconds} s. The results are in {path}")
    return not ok


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
