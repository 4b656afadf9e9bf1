"""The client against scripted servers, then against the example server, all on loopback."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
from tiny import IM_END, make_model

from data import Example, Sample
from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.scoring import waiting
from infra.scoring.rewards import RewardArgs, Rewards
from infra.text.tokenizer import load_tokenizer
from tools import reward_server
from tools.reward_server import Args, make_server

CPU = Compute(device="cpu")
GOOD = {"error_code": 0, "error_msg": "Success", "score": [0.5, -2]}
ROWS = [{"prompt": "1+1?", "answer": 2}, {"prompt": "Zwölf?", "answer": "#### 12"}]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return str(make_model(tmp_path_factory.mktemp("judge"), "reward"))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(waiting, "time", SimpleNamespace(sleep=pauses.append))
    return pauses


@pytest.fixture
def ask(judge):
    """The scores of the response "#### 2" to each row."""

    def ask(spec, rows=ROWS, prompt_ids=None, **flags):
        examples = [Example(i, row, prompt_ids or [1]) for i, row in enumerate(rows)]
        samples = [Sample(example.prompt, [*b"#### 2", IM_END]) for example in examples]
        rewards = Rewards(RewardArgs((spec,), **flags), load_tokenizer(judge), CPU)
        return rewards(examples, samples).total.tolist()

    return ask


@pytest.fixture
def scripted(serve):
    """A server that gives these (status, body) replies in turn, then repeats the last."""

    def scripted(*replies, seconds_per_byte=0):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                requests.append(SimpleNamespace(body=body, path=self.path, headers=self.headers))
                status, reply = replies[min(len(requests), len(replies)) - 1]
                text = reply if isinstance(reply, str) else json.dumps(reply)
                with contextlib.suppress(OSError):
                    for byte in f"HTTP/1.0 {status} x\r\n\r\n{text}".encode() if status else b"":
                        time.sleep(seconds_per_byte)
                        self.wfile.write(bytes([byte]))

        return serve(HTTPServer(("127.0.0.1", 0), Handler)), requests

    return scripted


@pytest.fixture
def example(serve):
    def example(*specs, weights=(), **flags):
        args = Args(port=0, rewards=RewardArgs(specs, weights), compute=CPU, **flags)
        return serve(make_server(args))

    return example


def test_the_request_is_three_lists_of_plain_text(scripted, ask):
    url, requests = scripted((200, GOOD | {"score": [1, 2, 3]}))
    user, system = {"role": "user", "content": "1-1?"}, {"role": "system", "content": "Be brief."}
    rows = [{"prompt": "Zwölf?"}, {"prompt": [user], "answer": 0}, {"prompt": [system, user]}]
    assert ask(url + "/score?v=1", rows) == [1, 2, 3]
    [request] = requests
    assert request.path == "/score?v=1" and request.headers["Content-Type"] == "application/json"
    assert request.body == {
        "src": ["Zwölf?", "1-1?", "system: Be brief.\n\nuser: 1-1?"],
        "tgt": ["", "0", ""],
        "response": ["#### 2"] * 3,
    }


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {"error_code": 500, "error_msg": "judge is ill", "score": [0, 0]}), "judge is ill"),
        ((503, "come back later"), "503.*come back later"),
        ((500, GOOD), "status 500"),
        ((200, "<html>"), "not a JSON object.*<html>"),
        ((200, [0, 0]), "not a JSON object"),
        ((200, GOOD | {"score": [1]}), "1 scores for 2"),
        ((200, GOOD | {"score": [1, float("nan")]}), "nan.*sample 1"),
        ((200, GOOD | {"score": [1, None]}), "null for sample 1"),
        ((200, GOOD | {"score": [1, "1"]}), "'1'.*sample 1"),
        ((None, ""), "closed connection"),
    ],
)
def test_a_failure_is_retried_and_never_becomes_a_score(scripted, ask, reply, message):
    url, requests = scripted(reply, reply, (200, GOOD), reply)
    assert ask(url) == [0.5, -2] and len(requests) == 3
    with pytest.raises(UsageError, match=f"{url}.*{message}"):
        ask(url, reward_tries=2)
    assert len(requests) == 5


def test_a_server_that_is_down_gets_growing_but_bounded_pauses(ask, pauses):
    with socket.socket() as deaf, pytest.raises(UsageError, match="try 7 of 7.*refused"):
        deaf.bind(("127.0.0.1", 0))
        ask(f"http://127.0.0.1:{deaf.getsockname()[1]}", reward_tries=7)
    assert pauses == [0.5, 1, 2, 4, 8, 8]


def test_the_timeout_covers_a_whole_reply_that_trickles_in(scripted, ask):
    url, _ = scripted((200, GOOD), seconds_per_byte=0.05)
    start = time.monotonic()
    with pytest.raises(UsageError, match="timed out after 0.3 s"):
        ask(url, reward_timeout=0.3, reward_tries=1)
    assert time.monotonic() - start < 2


def test_a_password_is_sent_but_not_printed(scripted, ask, capsys):
    url, requests = scripted((401, "no"))
    with pytest.raises(UsageError) as error:
        ask(url.replace("//", "//me:hush@") + "/?key=hush")
    assert requests[0].headers["Authorization"] == "Basic bWU6aHVzaA=="
    assert "hush" not in str(error.value) + capsys.readouterr().err


def test_the_example_sums_weighted_rewards(example, ask):
    assert ask(example("gsm8k", "gsm8k:flexible", weights=(1.0, 0.5))) == [1.5, 0]


@pytest.mark.parametrize("chat", [False, True])
def test_a_served_model_scores_as_a_local_one(example, ask, judge, chat):
    rows, ids = [{"prompt": [{"role": "user", "content": "Hi"}] if chat else "Hi"}], list(b"Hi")
    served = ask(example(judge, chat=chat), rows, ids)
    torch.testing.assert_close(served, ask(judge, rows, ids))


def test_functions_get_ids_only_with_a_tokenizer(example, ask, judge, tmp_path):
    file = tmp_path / "count.py"
    file.write_text("async def reward(completion_ids): return [len(i) for i in completion_ids]")
    assert ask(example(str(file), tokenizer=judge)) == [6, 6]
    with pytest.raises(UsageError, match="needs `completion_ids`"):
        ask(example(str(file)))


def test_the_examples_failures_reach_the_client_and_it_lives_on(example, ask):
    url = example("gsm8k", max_request_bytes=200)
    for row, message in [
        ({"prompt": "?", "answer": "Paris"}, "error_code 500.*Paris"),
        ({"prompt": "?"}, "error_code 500: no reward applies"),
        ({"prompt": "?" * 8_000_000}, "error_code 400.*--max-request-bytes"),
    ]:
        with pytest.raises(UsageError, match=message):
            ask(url, [row])
    assert ask(url) == [1, 0]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "{",
        "[]",
        '{"src": ["a"], "tgt": [2], "response": ["b"]}',
        '{"src": ["a"], "tgt": [], "response": ["b"]}',
    ],
)
def test_the_example_refuses_a_malformed_request(example, body):
    address = example("gsm8k").removeprefix("http://")
    with contextlib.closing(HTTPConnection(address, timeout=10)) as connection:
        connection.request("POST", "/", body)
        reply = json.load(connection.getresponse())
    assert reply["error_code"] == 400 and reply["score"] == []


def test_a_port_in_use_is_refused(example):
    port = int(example("gsm8k").rpartition(":")[2])
    with pytest.raises(UsageError, match="--port"):
        make_server(Args(port=port, rewards=RewardArgs(("gsm8k",))))


def test_a_flag_out_of_range_is_refused():
    with pytest.raises(UsageError, match="--port"):
        reward_server.main(Args(port=70000, rewards=RewardArgs(("gsm8k",))))


def test_ctrl_c_inside_a_bare_except_ends_the_command_and_gives_no_score(ask, tmp_path):
    (tmp_path / "deaf.py").write_text(
        "import signal\n\ndef reward(prompts):\n"
        "    try:\n        if prompts == ['stop']: signal.raise_signal(signal.SIGINT)\n"
        "    except: pass\n    return [0] * len(prompts)"
    )
    command = [sys.executable, reward_server.__file__, "--reward", "deaf.py", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            with pytest.raises(UsageError, match="closed connection|reset"):
                ask(process.stdout.readline().split()[-1], [{"prompt": "stop"}], reward_tries=1)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_command_prints_a_loopback_url_and_serves_it(ask, tmp_path):
    command = [sys.executable, reward_server.__file__, "--reward", "gsm8k", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:") and ask(url) == [1, 0]
        finally:
            process.kill()
