"""Runs seeds in a child process, which is replaced when it crashes or hangs."""

import gc
import multiprocessing
import time

from tests.fuzz.themes import theme_of

# Replacing the child from time to time frees the memory of its compiled programs.
SEEDS_PER_CHILD = 1000
# Seconds that a child may take to import JAX and write its first program.
STARTUP_SECONDS = 300


def work(seeds, pipe, themes=None, kernels=None):
    """The child's job. For each seed it sends the program's text, and then the verdict and the CPU time."""
    import tests.conftest  # noqa: F401
    from tests.fuzz.programs import generate, judge

    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    for seed in seeds:
        began = time.process_time()
        program = generate(seed, theme_of(seed, themes), kernels)
        pipe.send(str(program))
        pipe.send((*judge(program), time.process_time() - began))


def verdicts(seeds, patience, work=work):
    """Yields `(seed, program text, fault, gathers, differentiated, features, CPU seconds)` for each seed.

    A program that takes more than `patience` seconds counts as hung.
    """
    context, seeds = multiprocessing.get_context("spawn"), list(seeds)
    while seeds:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(batch := seeds[:SEEDS_PER_CHILD], theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            for seed in batch:
                seeds.pop(0)
                text = f"# seed {seed}, which could not be generated"
                text = _receive(ours, max(patience, STARTUP_SECONDS))
                yield seed, text, *_receive(ours, patience)
        except TimeoutError:
            yield seed, text, f"hang: no answer in {patience} s", (), False, (), 0.0
        except EOFError:
            child.join()
            yield seed, text, f"crash: exit code {child.exitcode}", (), False, (), 0.0
        finally:
            child.kill()
            child.join()


def _receive(pipe, patience):
    if not pipe.poll(patience):
        raise TimeoutError
    return pipe.recv()
