"""TRL's GRPO on the calculator, in TRL's own environment: spec.json in, result.json out."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import transformers
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_template

_ROOT = Path(__file__).parents[1]
_PEER = runpy.run_path(str(_ROOT / "bench" / "peer_trl.py"))


def main() -> None:
    spec, watch, setup = (
        json.loads(Path("spec.json").read_text()),
        _PEER["Stopwatch"](),
        _PEER["_SETUP"],
    )
    _lent = setup["lend_savings"](spec["head_skip"], spec["onednn"])
    sys.path.append(str(_ROOT))
    from tasks import calculator

    tokenizer = transformers.AutoTokenizer.from_pretrained(spec["model"])
    tokenizer.chat_template = (_ROOT / "infra/text/chatml_tools.jinja").read_text(encoding="utf-8")
    tokenizer.response_template = qwen3_template  # which reads the same call syntax
    config = _PEER["grpo_config"](spec)
    rows = Dataset.from_list(spec["rows"])
    rows.set_transform(lambda batch: batch | {"prompt": list(map(json.loads, batch["prompt"]))})
    tools = [calculator.add, calculator.subtract, calculator.multiply]
    reward: Any = calculator.reward
    trainer: Any = trl.GRPOTrainer(
        spec["model"], reward, config, rows, processing_class=tokenizer, tools=tools
    )
    play = trainer._generate

    def recorded(prompts: list[Any]) -> Any:
        result = play(prompts)
        pairs = zip(result[0], result[1], strict=True)
        watch.lengths[-1] += [(len(prompt), [len(episode)]) for prompt, episode in pairs]
        return result

    trainer._generate = watch.timed("generate", recorded)
    watch.follow_models(trainer)
    trainer.add_callback(watch)
    trainer.train()
    measured = watch.starts[0], watch.seconds, watch.phases, watch.lengths
    setup["write_result"](spec, ["trl", "transformers"], *measured)


if __name__ == "__main__":
    main()
