"""Time and peak memory of loading preference data, on the first start and on the second.

    python bench/data_scale.py --rows 60000 600000

Each start is a process of its own, which loads the data and draws one batch. Seconds leave out
imports; "before" is the peak memory once those and the tokenizer are loaded.
"""

import json
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


@dataclass(frozen=True)
class Args:
    rows: tuple[int, ...] = (60_000, 600_000)  # Pairs in each generated file.
    words: int = 20  # Mean length of a prompt, and of each response.
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Hub id or folder.
    folder: str | None = None  # Where the files and the cache go; by default a temporary one.


def write_pairs(path: Path, rows: int, words: int) -> None:
    rng = random.Random(0)
    lexicon = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 5))) for _ in range(5000)
    ]

    def turn(role: str) -> list[dict[str, str]]:
        text = " ".join(rng.choices(lexicon, k=rng.randint(words // 2 + 1, words * 3 // 2)))
        return [{"role": role, "content": text}]

    with path.open("w") as file:
        for _ in range(rows):
            row = {
                "prompt": turn("user"),
                "chosen": turn("assistant"),
                "rejected": turn("assistant"),
            }
            file.write(json.dumps(row) + "\n")


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def start(data: Path, cache: Path, name: str) -> tuple[float, float, float]:
    """Seconds, and peak memory before and after."""
    # Imported here: a child's peak memory starts from its parent's.
    from infra.rows.dataset import DataArgs, load_data
    from infra.rows.loader import Loader
    from infra.text.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(name)
    before, began = peak_megabytes(), time.perf_counter()
    args = DataArgs(data=(str(data),), cache_dir=str(cache))
    train, _ = load_data(args, tokenizer, "pairs", seed=0, max_positions=8192)
    Loader(train, batch_size=32, seed=0).next()
    return time.perf_counter() - began, before, peak_megabytes()


def main(args: Args) -> None:
    print("| Rows | File, MB | Cache, MB | Start | Seconds | Peak before, MB | Peak after, MB |")
    print("|---|---|---|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            data, cache = Path(folder, "pairs.jsonl"), Path(folder, "cache")
            write_pairs(data, rows, args.words)
            for name in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, before, after = pool.submit(
                        start, data, cache, args.tokenizer
                    ).result()
                stored = sum(file.stat().st_size for file in cache.iterdir())
                print(
                    f"| {rows:,} | {data.stat().st_size / 1e6:.0f} | {stored / 1e6:.0f} | {name} "
                    f"| {seconds:.1f} | {before:.0f} | {after:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
