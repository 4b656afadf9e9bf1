"""Write what the SAT task needs to start from nothing: a tokenizer and a small Llama's config.

python tools/make_sat.py runs/sat/new
python sft.py --data sat --model runs/sat/new --from-scratch
"""

import json
import sys
from pathlib import Path

import tyro
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tasks.sat import VOCABULARY


def main(folder: Path, /, layers: int = 4, heads: int = 4) -> None:
    """
    Args:
        folder: A new or empty folder.
        layers: The model's depth.
        heads: Its width, in attention heads of 32 dimensions.
    """
    if min(layers, heads) < 1:
        _refuse("--layers and --heads must be at least 1")
    if folder.is_file() or any(folder.glob("*")):
        _refuse(f"{folder} is in use; name a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)

    ids = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[EOS]"])  # not [UNK]: a response pays for each that it writes
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "[EOS]",
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": len(ids),
            "hidden_size": 32 * heads,
            "intermediate_size": 64 * heads,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "max_position_embeddings": 1024,
            "bos_token_id": None,
            "eos_token_id": ids["[EOS]"],
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    print(f"Next: python sft.py --data sat --model {folder} --from-scratch")


def _refuse(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
