"""The word count, written in each of our ways, beside Storm, Flink and Bytewax. And its latency."""

import itertools
import random
import string
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path
from statistics import median

import racing
import rivals
from racing import HERE, PYSTORM, Side, check

OFFERED = """the ferry left before the rain
nine gulls circle a boat in the bay
salt dries on the harbour wall
old ropes creak at low tide
fog hides every light tonight again
"""


def write_sentences(size, folder):
    """Ten words each, of 3 to 10 letters, by Zipf's law over 50,000."""
    rng, words = random.Random(1), set()
    while len(words) < 50_000:
        words.add("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 10))))
    words = rng.sample(sorted(words), len(words))
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    folder.mkdir()
    for part in range(2):
        with open(folder / f"{part}.txt", "w") as file:
            for _ in range(part, size, 2):
                print(*rng.choices(words, cum_weights=weights, k=10), file=file)


def sentences(size):
    return racing.cached(f"sentences-{size}", partial(write_sentences, size))


@cache
def true_counts(size):
    counts = Counter()
    for path in sentences(size).iterdir():
        counts.update(path.read_text().split())
    return sorted(f"{word} {count}" for word, count in counts.items())


def count_words(size, command, costs=None):
    with tempfile.TemporaryDirectory() as output:
        done = racing.run(command(), env={"BENCH_PARTS": sentences(size), "BENCH_OUTPUT": output})
        files = filter(Path.is_file, Path(output).iterdir())
        lines = [line for file in files for line in file.read_text().splitlines()]
    check(sorted(line.replace("\t", " ") for line in lines) == true_counts(size))
    if costs is not None:
        costs.append((done.start - done.launched, done.peak_mb))
    return done.secs


def local(file, *arguments):
    return lambda: [*PYSTORM, "local", HERE / file, "--", *arguments]


STORM = {"Storm 2.8.3, acked": partial(rivals.storm, "words")}
PER_WORD = {
    "Bolts, acked": local("words.py"),
    "A stateful bolt, exactly once": local("words.py", "stateful"),
}
BY_BATCH = {
    "A stream, exactly once": local("words_stream.py"),
    "Arrow bolts, exactly once": local("words_arrow.py"),
}
JOBS = {
    "Words, a call for each": (5_000_000, PER_WORD, STORM),
    "Words, a Python call for each": (
        1_000_000,
        PER_WORD,
        {"Bytewax 0.21, no guarantee": partial(rivals.bytewax, "each_word", 1)},
    ),
    "Words, in any way": (
        5_000_000,
        BY_BATCH,
        {
            "Flink 2.2, no guarantee": rivals.flink,
            "Bytewax 0.21, no guarantee": partial(rivals.bytewax, "summed_words", rivals.CORES),
        },
    ),
    "Words, over multilang": (
        100_000,
        {"ShellBolts, acked": lambda: local("words_shell.py", *rivals.shell_bolts())()},
        {"Storm 2.8.3, acked": lambda: rivals.storm("shell", *rivals.shell_bolts())},
    ),
}


def race_rates(options):
    racing.heading()
    costs = {}
    for job, (size, *sides) in JOBS.items():
        if racing.wanted(job, options):
            size = round(size * options.scale)
            ours, peers = (
                [
                    Side(
                        name, partial(count_words, size, command, costs.setdefault((job, name), []))
                    )
                    for name, command in each.items()
                ]
                for each in sides
            )
            racing.race(job, size, ours, peers, options)
    print()
    racing.heading("Job", "Who", "Launch to the first tuple, s", "Memory of all processes, MB")
    for (job, name), runs in costs.items():
        if runs and "Python" not in job and "multilang" not in job:
            secs, megabytes = map(median, zip(*runs, strict=True))
            racing.row(job, name, f"{secs:.2f}", round(megabytes))


def offer(rate, command, warm_up):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_text(OFFERED)
        settings = {"RATE": rate, "WARMUP": warm_up, "SECONDS": 5, "INPUT": "input", "OUTPUT": "."}
        [figures] = racing.run(
            command, folder, {f"BENCH_{k}": v for k, v in settings.items()}
        ).reports
    check(not figures["failed"], "Tuples have failed.")
    return figures["p50_ms"], figures["p99_ms"], figures["completed"] / 5


def race_latency(options):
    """The JVM is given longer to warm up."""
    sides = {"pystorm": (local("latency.py")(), 2)}
    sides |= {} if options.no_peers else {"Storm": (rivals.storm("latency"), 12)}
    racing.heading("Offered, a second", "Who", "p50, ms", "p99, ms", "Completed, a second")
    for rate in (20_000, 150_000):
        runs = {name: [] for name in sides}
        for _, name in itertools.product(range(options.repeat), sides):
            runs[name].append(offer(round(rate * options.scale), *sides[name]))
        for name, each in runs.items():
            p50, p99, completed = map(median, zip(*each, strict=True))
            racing.row(
                round(rate * options.scale), name, f"{p50:.2f}", f"{p99:.1f}", round(completed)
            )


if __name__ == "__main__":
    options = racing.parser(f"{__doc__} The job `latency` runs only if it is named.").parse_args()
    (race_latency if options.only == ["latency"] else race_rates)(options)
