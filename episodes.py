"""From a prompt to responses: one generation, or an episode of turns with tools and environments.

An episode is a single response, in which the model's turns alternate with tokens that it reads:

    tokens    <call: add 2, 3> <end> | <tool: 5> <assistant> | It is 5. <end>
    trained   yes                    | no                    | yes

Only sampled tokens have a log-probability, a KL, a value or an advantage, so no loss needs to know
of turns. They are never decoded and encoded again, and an episode keeps its keys and values while
it waits for a tool. Meanwhile the others go on.
"""

from collections.abc import Generator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from data import Example
from generate import Engine, Response, Row
from infra.agents.toolbox import Opening, Toolbox
from infra.agents.workers import Job, Result
from infra.errors import require
from infra.sampling import Sampler
from infra.text.turns import Episode, Transcript
from model import Transformer

# Where an episode yields a job, it waits for the result. Where it yields MODEL, the model writes.
MODEL = None
Waiting = Generator[Job | None, Result, None]


def play(
    policy: Transformer, examples: list[Example], group_size: int, sampler: Sampler
) -> list[Response]:
    """`group_size` responses to each example: P x G of them, prompt by prompt."""
    if not sampler.toolbox:  # nothing can answer, so the first turn is the last
        return sampler.generate(policy, [example.prompt for example in examples], group_size)
    return sampler.run_episodes(policy, examples, group_size, partial(run_all, sampler.toolbox))


def take_turns(
    opening: Opening, row: Row, log: Transcript, engine: Engine, max_turns: int | None
) -> Generator[Job | None, Result, str]:
    """Generate, parse, call, append, go on. Returns why the episode ends."""
    seat, dialogue, tokens, turn = opening.seat, opening.dialogue, row.own.tokens, 0
    while True:
        yield MODEL
        said, malformed = dialogue.read(log.chat, tokens[row.turn :])
        log.messages.append(said)
        turn += 1
        if not row.stopped:
            return "cut_off"
        log.malformed_calls += malformed  # such a turn is plain text

        news = []  # the messages that answer this turn
        if "tool_calls" in said:
            for call in said["tool_calls"] if turn != max_turns else ():
                result = yield (job := seat.call(call))
                log.calls.append((job.name, result.error is not None))
                if result.timed_out:
                    return "timed_out"
                content = result.value if result.error is None else str({"error": result.error})
                news.append({"role": "tool", "name": call["function"]["name"], "content": content})
        elif seat.has("get_reply"):
            result = yield seat.reply(said["content"])
            if result.error is not None:
                return "timed_out" if result.timed_out else "failed"
            reply, reward = result.value
            if reward is not None:
                log.turn_rewards.append((len(row.outputs) - 1, reward))
            if reply is None:
                return "done"
            news.append({"role": "user", "content": reply})
        else:
            return "done"
        if turn == max_turns:
            return "max_turns"

        room = engine.sampling.max_new_tokens - len(tokens) - 1  # one is left to be sampled
        inserted = dialogue.between(said, tokens[-1], news, room)
        if inserted is None:
            return "no_room"
        log.messages += news
        engine.resume(row, inserted)


def run_one(
    opening: Opening, row: Row, log: Transcript, engine: Engine, max_turns: int | None
) -> Waiting:
    """An episode, and then its environment's verdict."""
    log.ending = yield from take_turns(opening, row, log, engine, max_turns)
    row.stopped = log.ending in ("done", "max_turns")  # any other counts as cut off
    engine.finish(row)
    if opening.seat.has("get_reward"):
        result = yield opening.seat.reward()
        broken = log.ending in ("timed_out", "failed")  # its environment may be past scoring
        require(result.error is None or broken, f"get_reward() failed: {result.cause}")
        log.rewards[opening.seat.kind.name] = result.value


def run_all(toolbox: Toolbox, openings: list[Opening], engine: Engine) -> list[Episode]:
    """Run one rank's episodes side by side. Each goes on as soon as it has what it waits for."""
    logs, workers = [Transcript(opening.messages) for opening in openings], toolbox.workers
    each = zip(openings, engine.rows, logs, strict=True)
    episodes = [run_one(*own, engine, toolbox.args.max_turns) for own in each]

    def advance(i: int, result: Result) -> None:
        logs[i].seconds += result.seconds
        with suppress(StopIteration):
            if job := episodes[i].send(result):
                workers.start(i, job)

    for episode in episodes:
        next(episode)  # as far as the model's first turn
    while engine.ready or workers.busy:
        for row in engine.step() if engine.ready else ():  # the rows whose turn has ended
            advance(row.index, Result())
        while results := workers.results(wait=not engine.ready):
            for i, result in results:
                advance(i, result)
    return list(map(Episode.of, engine.responses(), logs))


def turn_rewards(responses: list[Response]) -> Tensor:
    """What `get_reply` has paid, each at the last sampled token of its turn: [n]."""
    rewards = [torch.zeros(response.length) for response in responses]
    for own, response in zip(rewards, responses, strict=True):
        if isinstance(response, Episode):
            for token, reward in response.transcript.turn_rewards:
                own[token] = reward
    return torch.cat(rewards).to(responses[0].output.logp.device)
