"""Continue the opening of a review, and be kind. The default task of most scripts.

The score counts words from two short lists, each word once, so repeating one earns nothing.
For sft.py, dpo.py and rm.py, each row also has endings made from the same words.
"""

import random
import re

SETTINGS = {
    "max_new_tokens": 8,
    "temperature": 0.7,
    "ppo": {"steps": 60, "batch_size": 16, "minibatch_size": 8, "critic_lr": 1e-4},
    "grpo": {"steps": 40, "batch_size": 4, "group_size": 4, "eval_group_size": 1},
    "sft": {"steps": 30, "batch_size": 16, "lr": 5e-5},
    "dpo": {"steps": 30, "batch_size": 8, "lr": 1e-5},
    "rm": {"steps": 30, "batch_size": 8, "lr": 5e-5},
}

GOOD = """amazing beautiful brilliant charming delightful enjoyable excellent fantastic fun good
great impressive lovely nice outstanding perfect pleasant remarkable splendid superb terrific
wonderful""".split()
BAD = """annoying awful bad bland boring disappointing dreadful dull frustrating horrible lousy
mediocre messy painful poor sloppy tedious terrible ugly unpleasant useless weak""".split()
# Scored too, but they do not fit the endings below.
ALSO_GOOD = """awesome best captivating comfortable delicious delight engaging enjoy enjoyed
exciting fascinating favorite friendly gem happy helpful impressed incredible inspiring interesting
joy love loved masterpiece pleased pleasure recommend refreshing stunning success treat""".split()
ALSO_BAD = """broken confusing difficult disappointed disappointment disaster expensive failed
failure flawed hard hate lacking letdown mess nightmare overpriced overwhelming problem rude sad
slow uncomfortable underwhelming waste worse worst wrong""".split()
NEGATIONS = {"not", "no", "never", "hardly", "nothing"}

SUBJECTS = """album app bakery band bar beach bike book breakfast cafe camera camp car class coffee
comedy concert course cruise dessert dinner documentary drama exhibition festival film flight game
garden guide gym headset hike hotel jacket keyboard laptop lecture lunch market meal menu movie
museum musical novel opera park party phone pizza play podcast pool resort restaurant ride room
salad sequel series service shop show sofa soup spa story tablet theater tour trip watch wine
workshop zoo""".split()
OPENINGS = [
    "The {} was",
    "This {} is",
    "I thought the {} was",
    "Honestly, the {} was",
    "Overall, this {} is",
    "I found the {}",
    "In my opinion, the {} is",
    "To be fair, the {} was",
    "We agreed that the {} was",
    "My review: this {} is",
    "In the end, the {} felt",
    "I have to say, the {} was",
    "To me, the {} seemed",
    "After all that, the {} was",
]
ENDINGS = [" {}.", " really {}.", " {} and {}.", " simply {}.", " {}, even {}.", " quite {}."]


def rows(split: str) -> list[dict]:
    """Every eighth subject is held out."""
    rng = random.Random(split)
    subjects = [s for i, s in enumerate(SUBJECTS) if (i % 8 == 0) == (split == "eval")]
    result = []
    for prompt in (opening.format(subject) for subject in subjects for opening in OPENINGS):
        good, bad = (rng.choice(ENDINGS).format(*rng.sample(words, 2)) for words in (GOOD, BAD))
        either = rng.choice([good, bad])
        result.append({"prompt": prompt, "completion": either, "chosen": good, "rejected": bad})
    rng.shuffle(result)
    return result


def reward(completions: list, **columns: list) -> list[float]:
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [_score(text) for text in texts]


def _score(text: str) -> float:
    """Good words minus bad words, from -2 to 2. A negation just before a good word spoils it."""
    words = re.findall(r"[a-z]+", re.sub("n['’]t", " not", text.lower()))
    signs = {}
    for i, word in enumerate(words):
        negated = not NEGATIONS.isdisjoint(words[max(0, i - 3) : i])
        if word in GOOD or word in ALSO_GOOD:
            signs[word] = -1 if negated else 1
        elif word in BAD or word in ALSO_BAD:
            signs[word] = 0 if negated else -1
    return float(max(-2, min(2, sum(signs.values()))))
