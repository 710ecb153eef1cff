"""A project of whole conversations for a tiny model, in which only the first of two replies earns anything."""

from tests import tiny

SHOP = """
import glob, os, signal

def customer(messages, row):
    if len(messages) == 4 and glob.glob(os.environ.get("STRIKE_AT", "")):
        os.kill(os.getpid(), signal.SIGKILL)
    return "so old" if len(messages) == 2 else None

def other_customer(messages, row):
    return "very new" if len(messages) == 2 else None

def first_reply(messages, responses):
    return [turns[1]["content"].split().count("good") if len(turns) == 3 else 0 for turns in messages]

class Shop:
    def reset(self, **row):
        self.row = row
        return " red"

    def get_reward(self):
        return len(self.row["prompt"][0]["content"])
"""
FIRST_REPLY = {"kind": "function", "function": "shop.py:first_reply"}
GOLD = {
    "judge": FIRST_REPLY,
    "every": 10,
    "prompts": 48,
    "guards": tiny.NO_GUARDS,
    "best_of": None,
    "allow_longer": True,
}
OPTIMIZE = {"steps": 10, "max_new_tokens": 8, "learning_rate": 0.005, "checkpoint_every": 2, "loop_penalty": 0}


def write_project(folder, **changes):
    recipe = {
        "policy": {
            "model": "chatty",
            "stop_after": tiny.WORDS[::2],
            "serving": {"temperature": 1, "max_new_tokens": 8},
        },
        "environment": {"user": {"kind": "function", "function": "shop.py:customer"}},
        "collect": None,
        "reward": {"judge": FIRST_REPLY},
        "optimize": OPTIMIZE,
        "gold": GOLD,
    }
    tiny.save(folder / "chatty", tiny.model(initializer_range=0.05), tiny.tokenizer(chat=True))
    (folder / "shop.py").write_text(SHOP)
    return tiny.write_project(folder, **recipe | changes)
