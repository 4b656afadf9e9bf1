"""The manual as data: its pages, and the commands in them."""

import re
import shlex
import sys
from dataclasses import dataclass
from string import Template

import pytest
from scripts import ROOT

SCRIPTS = ("ppo", "grpo", "dpo", "kto", "distill", "sft", "rm")
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass
class Command:
    program: str  # one of SCRIPTS, or a module such as bench.kills
    words: list  # what follows it
    launcher: list  # torchrun's own words

    def get(self, flag):
        """A flag's values; None if it is not there."""
        return dict(self.options()).get(flag)

    def options(self):
        starts = [i for i, word in enumerate(self.words) if word.startswith("--")]
        ends = [*starts[1:], len(self.words)]
        return [(self.words[i], self.words[i + 1 : j]) for i, j in zip(starts, ends, strict=False)]

    @property
    def ranks(self):
        return int(
            self.launcher[self.launcher.index("--nproc-per-node") + 1] if self.launcher else 1
        )


def commands(page):
    """Every call of one of our programs, in shell blocks and in code spans, in order."""
    lines, variables, found = [], {}, []
    pieces = FENCE.split(PAGES[page])  # prose, language, code, prose, ...
    for i in range(0, len(pieces), 3):
        spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", pieces[i]))
        lines += [span for span in spans if re.match(r"(python3?|torchrun|plainrlhf) ", span)]
        if pieces[i + 1 : i + 2] in (["sh"], ["bash"]):
            lines += pieces[i + 2].replace("\\\n", " ").splitlines()
    for line in lines:
        for part in Template(line).safe_substitute(variables).split(" && "):
            words = [w for w in shlex.split(part, comments=True) if w not in ("&", "...", "export")]
            while words and re.match(r"[A-Z_]+=", words[0]):
                name, _, variables[name] = words.pop(0).partition("=")
            if words and (command := _command(words)):
                found.append(command)
    return found


def _command(words):
    if words[0] not in ("python", "python3", "torchrun", "plainrlhf"):
        return None
    if words[1:3] == ["-m", "bench"] and len(words) > 3 and not words[3].startswith("-"):
        words = [*words[:2], f"bench.{words[3].replace('-', '_')}", *words[4:]]
    for i, word in enumerate(words):
        module = word.removesuffix(".py").replace("/", ".")
        if module in SCRIPTS or module.startswith(("bench.", "tools.")):
            launcher = [w for w in words[1:i] if w not in ("-m", "plainrlhf")]
            return Command(module, words[i + 1 :], launcher if words[0] == "torchrun" else [])
    return None


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty folder to run commands in, with W&B turned off."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or it would stay off for later tests
