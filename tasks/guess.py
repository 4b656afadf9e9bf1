"""Guess a number from 1 to 9 in three tries, with a hint after each.

    python grpo.py --data guess

A template for a game or a simulated user: an environment with state, that answers in words.
"""

import re

SETTINGS = {
    "env": f"{__file__}:Game",
    "max_new_tokens": 48,
    "grpo": {"steps": 12, "batch_size": 9, "group_size": 4, "lr": 5e-6, "kl_coeff": 0.0},
    "ppo": {"steps": 12, "batch_size": 36, "lr": 1e-5, "kl_coeff": 0.0, "critic_lr": 1e-4},
}
TRIES = 3


def rows(split: str) -> list[dict]:
    """One game is played as an example. There are only nine, so an evaluation has the same ones."""
    rules = "Guess my number from 1 to 9. Answer with one number only."
    played = [rules, "3", "Higher.", "8", "Lower.", "6", f"Right! I have a new number. {rules}"]
    prompt = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(played)]
    return [{"prompt": prompt, "secret": secret} for secret in range(1, 10)] * 4


class Game:
    def reset(self, secret: int, **columns: object) -> None:
        self.secret, self.tries, self.won = secret, 0, False

    def get_reply(self, text: str) -> tuple[str | None, float]:
        """The next message, or None to end the game; and this turn's reward."""
        self.tries += 1
        numbers = re.findall(r"\d+", text)
        # A guess is paid, and nothing is fined: to ramble until it is cut off would escape a fine.
        if len(numbers) != 1 or len(numbers[0]) != 1:
            hint, reward = "Answer with one number only.", 0.0
        else:
            self.won = int(numbers[0]) == self.secret
            hint, reward = "Higher." if int(numbers[0]) < self.secret else "Lower.", 0.1
        return None if self.won or self.tries == TRIES else hint, reward

    def get_reward(self) -> float:
        return float(self.won)
