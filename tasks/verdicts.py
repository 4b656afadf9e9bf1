"""The sentiment task's endings, each alone with whether it is kind. The default task of kto.py."""

from tasks import sentiment

SETTINGS = {"kto": {"steps": 30, "batch_size": 16, "lr": 1e-5}}


def rows(split: str) -> list[dict]:
    return [
        {
            "prompt": row["prompt"],
            "completion": row["completion"],
            "label": row["completion"] == row["chosen"],
        }
        for row in sentiment.rows(split)
    ]
