"""Neither an escape code nor a URL's password reaches the terminal, by whatever way it goes."""

import functools
import json
import logging
import random
import runpy
import signal
import sys
import unicodedata
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from runs import before_call, raising
from scripts import ROOT, flags, write_lines

import sft
from infra import errors
from infra.optim import Optimizer
from infra.record.terminal import Report
from infra.storage import progress
from model import Transformer
from tools import plot

CODES = "\x1b]0;title\x07\x1b[2J\x9b1m\r"
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b1m\r"
URL = "nowhere://me:hunter2@place/x"  # no driver has this scheme, so nothing is contacted


def obeyed(text):
    return {c for c in text if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t"}


def assert_shown(text):
    assert SHOWN in text and not obeyed(text), text


def test_a_note_keeps_plain_text_and_shows_each_control_character(capsys):
    rng, plain = random.Random(0), "é 語 👩‍💻 \\x1b\ttab\nمرحبا"
    errors.notify(plain)
    assert capsys.readouterr().err == f"{plain}\n"
    for _ in range(200):
        text = "".join(chr(rng.choice([rng.randrange(256), 0x202E, 0xDC80])) for _ in range(9))
        rng.choice([errors.notify, errors.notify_once, errors.notify_from_rank])(text)
        said = capsys.readouterr().err
        assert not obeyed(said) and "\u202e" not in said
        assert all(c in said or ascii(c)[1:-1] in said for c in text)


def test_codes_in_rows_are_shown_and_still_reach_the_model(train, capsys):
    write_lines("rows.jsonl", [{"prompt": f"{i}{CODES}"} for i in range(6)])
    run = train("grpo", "run", "--steps 1 --data rows.jsonl")
    for text in capsys.readouterr():
        assert_shown(text)
    assert json.dumps(CODES)[1:] in (run / "samples.jsonl").read_text()


def test_codes_in_the_name_of_a_file_or_a_flag_are_shown(train, capsys):
    Path("rows").mkdir()
    Path("rows", f"{CODES}.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{]\n')
    assert_shown(train.fails("sft", "run", "--data rows"))
    with pytest.raises(SystemExit, match="2"):
        flags("sft", "--schedule", Path(CODES))
    assert_shown(capsys.readouterr().err)


def test_codes_in_a_servers_message_are_shown(train, serve):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"error_code": 1, "error_msg": CODES}).encode())

    url = serve(HTTPServer(("127.0.0.1", 0), Handler))
    assert_shown(train.fails("grpo", "run", f"--steps 1 --reward {url} --reward-tries 1"))


def test_codes_in_a_bars_label_and_in_the_summary_are_shown(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_TERMINAL_SECONDS", 0)
    progress.progress(f"Reading {CODES}", total=1).close()
    assert SHOWN in capsys.readouterr().err
    report = Report(0, 1)
    report.line({"step": 1, "seconds": 1, f"pass@{CODES}": 1}, [], has_eval=False)
    report.summary(1, f"The model is in {CODES}")
    out, err = capsys.readouterr()
    assert_shown(out)
    assert "\x07" not in err


def test_what_a_library_logs_or_warns_of_is_safe(train, monkeypatch, capsys):
    def speak(args):
        logger.warning("\x1b[1mbold\x1b[0m %s %s", CODES, URL, exc_info=OSError(CODES))
        said.append(warnings.formatwarning(f"{CODES} {URL}", UserWarning, "client.py", 1))

    logger, said, before = logging.Logger("client"), [], warnings.formatwarning
    logger.addHandler(logging.StreamHandler(sys.stderr))
    monkeypatch.setattr(sft, "main", speak)
    train("sft", "run")
    for text in (logged := capsys.readouterr().err), *said:
        assert_shown(text)
        assert "hunter2" not in text
    assert logged.startswith("bold ") and f"OSError: {SHOWN}" in logged
    assert warnings.formatwarning is before and logging.getLogRecordFactory() is logging.LogRecord


def test_a_bugs_traceback_is_safe(train, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    before_call(monkeypatch, Optimizer, "step", 1, raising(ValueError(f"{CODES} {URL}")))
    with pytest.raises(ValueError) as caught:
        train("sft", "run")
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert_shown(text := capsys.readouterr().err)
    assert "Traceback" in text and "hunter2" not in text


def _fail_on_rank_1(error, rank):
    if rank == 1:
        before_call(pytest.MonkeyPatch(), Transformer, "hidden_states", 1, raising(error))


def test_one_ranks_last_words_are_safe(jobs):
    prepare = functools.partial(_fail_on_rank_1, ValueError(f"{CODES} {URL}"))
    job, _ = jobs.on(2, "sft", "qwen3", "", prepare=prepare)
    assert_shown(job.output)
    assert job.statuses == [1, 1] and "hunter2" not in job.output


def test_the_plot_tool_shows_codes_in_a_metrics_name(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        plot.main([write_lines(tmp_path / "metrics.jsonl", [{"step": 1, CODES: 1}])])
    assert_shown(capsys.readouterr().err)


MISTAKES = {
    "--uplod-to {url}": "--uplod-to",
    "--uplod-to={url}": "--uplod-to",
    "-upload-to={url}": "-upload-to",
    "--steps 1 upload_to={url}": "upload_to",
    "--steps 1 {url}": "***@place",
    "--steps {url}": "--steps",
    "--schedule {url}": "--schedule",
    "--data {url} --dta x": "--dta",  # tyro suggests --data, with its value
    "--config c.toml --uplod-to x": "--uplod-to",
    "--config bad.toml": "--steps is",
    "--config {url}": "no such file",
    "--task {url}": "--task",
    "--device {url}": "is unknown",
    "--data upload_to={url}": "upload_to=",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistyped_flag_is_explained_without_its_password(train, capsys, monkeypatch, mistake):
    monkeypatch.setenv("COLUMNS", "200")
    Path("c.toml").write_text(f'upload_to = "{URL}"')
    Path("bad.toml").write_text(f'steps = "{URL}"')
    with pytest.raises(SystemExit, match="2"):
        train("sft", "run", mistake.format(url=URL))
    said = "".join(capsys.readouterr())
    assert MISTAKES[mistake] in said and "hunter2" not in said, said


@pytest.mark.parametrize("flag", ["--rewrd", "--device"])
def test_the_reward_server_hides_a_password_too(capsys, monkeypatch, flag):
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(sys, "argv", ["reward_server.py", f"{flag}={URL}"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "tools/reward_server.py"), run_name="__main__")
    assert flag in (said := capsys.readouterr().err) and "hunter2" not in said


def test_help_hides_a_password_and_the_run_gets_it(train, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    Path("c.toml").write_text(f'upload_to = "{URL}"')
    with pytest.raises(SystemExit, match="0"):
        flags("sft", "--config c.toml --help")
    assert "hunter2" not in (said := capsys.readouterr().out) and "***@place" in said
    args = flags("grpo", f"--config c.toml --reward {URL} --stop", Path(CODES))
    assert (args.run.upload_to, args.rewards.reward) == (URL, (URL,))
    assert args.sampling.stop == (CODES,)
