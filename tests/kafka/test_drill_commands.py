"""`pystorm drill` in a pipe and on a terminal. `pystorm hive` shares all of this."""

import os
import re
import signal
import subprocess
import sys

import pexpect
import pytest

from drilling import ENDLESS, Drill
from support import PYSTORM, ROOT, pystorm


@pytest.fixture
def drill(kafka):
    return Drill(kafka).make(*(f'{{"n":{n},"pageName":"p"}}' for n in range(2000)))


def test_only_rows_go_to_stdout_and_the_first_error_ends_a_script(drill, tmp_path):
    script = drill.sql(
        "\ufeff-- Two; rows\r\nSELECT n, nope FROM {} LIMIT 2;\r\n\r\nSELEKT 1;\r\nSELECT 5"
    )
    (tmp_path / "script.sql").write_text(script, newline="")

    by_file = pystorm("drill", "-f", tmp_path / "script.sql", "--format", "csv")
    by_pipe = pystorm("drill", "--format", "jsonl", input=script)

    assert (by_file.returncode, by_file.stdout) == (1, "n,nope\n0,\n1,\n")
    assert re.match(r"Warning: .*`nope`.*\nError: At line 4, column 1", by_file.stderr)
    assert by_pipe.stdout == '{"n":0,"nope":null}\n{"n":1,"nope":null}\n'


@pytest.mark.parametrize("stop", ["close", "interrupt"])
def test_a_result_without_end_is_streamed_until_it_is_stopped(drill, stop):
    command = [
        *PYSTORM,
        "drill",
        "--format",
        "tsv",
        "-e",
        drill.sql("SELECT a.n, b.n, c.n FROM {} a, {} b, {} c"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1 << 20).count(b"\n") > 10_000
        if stop == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        said = process.stderr.read()

    assert (process.returncode, said) == (
        (1, b"") if stop == "close" else (130, b"The statement was cancelled.\n")
    )


def open_shell(command):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    shell = pexpect.spawn(
        PYSTORM[0], [*PYSTORM[1:], command], env=environment, encoding="utf-8", dimensions=(40, 200)
    )
    shell.expect(f"{command}[^>\n]*>")
    return shell


def answer(shell, keys, *expected):
    shell.send(keys)
    for text in expected:
        shell.expect_exact(text)
    # The next prompt turns bracketed paste on.
    shell.expect_exact("\x1b[?2004h")


def test_the_shell(drill, home):
    with open_shell("drill") as shell:
        answer(shell, "use kafka;\r", "Default schema changed to [kafka]", "1 row (")
        answer(
            shell, f"select ';' as a,\rcount(n) + 1\rfrom `{drill.topic}`;\r", "...>", "|   2001 |"
        )
        shell.send("select max(t.pagen\t")
        shell.expect_exact("Name")
        shell.send(f") from {drill.topic}\x02" + "\x02" * (len(drill.topic) - 1) + "`\x05\t")
        shell.expect_exact("`")
        shell.expect_exact("`")
        answer(shell, " t;\r", "| p ")
        answer(shell, "select nope(1);\r", "Error: At line 1, column 8")
        answer(shell, "half typed\x03")
        shell.send(drill.sql(ENDLESS) + ";\r")
        shell.expect_exact("Ctrl-C cancels.")
        answer(shell, "\x03", "cancelled")
        answer(shell, "!format jsonl\r")
        answer(shell, "select 6 * 7 as x;\r", '{"x":42}')
        shell.sendeof()
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0
    assert (home / "drill-history").stat().st_mode & 0o777 == 0o600

    with open_shell("drill") as shell:
        shell.send("\x1b[A")
        shell.expect_exact("6 * 7")
        answer(shell, "\r", "| 42 |")


def test_hives_shell():
    with open_shell("hive") as shell:
        answer(shell, "create table words (w string);\r", "Done")
        answer(shell, 'select count(*), ";" from words;\r', "|   0 | ;")
        shell.send("quit;\r")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0


def test_the_benchmark_runs(kafka):
    """It starts a broker of its own. The fixture stands for the need of Kafka."""
    command = [sys.executable, ROOT / "benchmarks/drill.py", "race", "memory", "--no-peers"]

    output = subprocess.check_output([*command, "--repeat=1", "--scale=0.0001"], text=True)

    assert output.count("pystorm drill") == 2 and "| 5,000 | 1GB |" in output
