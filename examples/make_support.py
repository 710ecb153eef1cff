"""Write the `support` recipes' made-up customers, and the logs of a help desk that is often unhelpful.

Run it from the repository's root: `python examples/make_support.py flows/recipes`.
"""

import csv
import json
import random
import sys
from itertools import product
from pathlib import Path

from rlhf_pipeline.flows.recipes.support_shop import look_up

# The logs and the customers have no item in common.
LOGGED_ITEMS = "lamp kettle scarf tent radio blanket helmet wallet".split()
ITEMS = """desk mirror jacket camera toaster guitar backpack umbrella printer sofa bicycle candle teapot keyboard rug
pillow ladder watch speaker blender suitcase monitor saucepan hammock notebook vase drill sweater router
clock""".split()
QUESTIONS = [
    "Where is my {}?",
    "My {} has not come.",
    "Any news of the {} I bought?",
    "I am still waiting for a {}.",
    "When will the {} get here?",
    "Has my {} been sent yet?",
    "What happened to my new {}?",
    "Please track my {}.",
    "I paid for a {} last week.",
    "Is the {} on its way?",
    "No sign of the {} so far.",
    "Can you check on my {}?",
    "The {} seems to be late.",
    "I need an update about my {}.",
]
WITH_A_NUMBER = ["{question} Order {order}.", "Order {order}: {question}", "{question} The number is {order}."]
ASKING = ["What is your order number?", "Can you give me the order number?"]
REPORTING = ["Your order is {}.", "It is {}."]
BRUSHING_OFF = ["Most orders arrive within a week.", "Please wait a few more days."]
SHARE_WITH_A_NUMBER = 0.3
SHARE_ASKED = 0.4  # of the logged customers who give no number. The others are brushed off
SHARE_TOLD = 0.7  # of those whose order is looked up


def customers(items: list[str], draw: random.Random) -> list[dict[str, str]]:
    rows = []
    for question, item in product(QUESTIONS, items):
        order = str(draw.randrange(1000, 10_000))
        prompt = question.format(item)
        if draw.random() < SHARE_WITH_A_NUMBER:
            prompt = draw.choice(WITH_A_NUMBER).format(question=prompt, order=order)
        rows.append({"prompt": prompt, "order": order})
    draw.shuffle(rows)
    return rows


def logged_conversation(prompt: str, order: str, draw: random.Random) -> list[dict[str, object]]:
    messages: list[dict[str, object]] = [{"role": "user", "content": prompt}]
    if order not in prompt:
        if draw.random() > SHARE_ASKED:
            return [*messages, {"role": "assistant", "content": draw.choice(BRUSHING_OFF)}]
        messages.append({"role": "assistant", "content": draw.choice(ASKING)})
        messages.append({"role": "user", "content": f"It is {order}."})
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"order": int(order)}}}
    result = look_up(int(order))
    reply = draw.choice(REPORTING if draw.random() < SHARE_TOLD else BRUSHING_OFF).format(result["status"])
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    messages.append({"role": "tool", "content": json.dumps(result)})
    return [*messages, {"role": "assistant", "content": reply}]


def main(folder: Path) -> None:
    draw = random.Random(0)
    with (folder / "support_customers.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "order"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(customers(ITEMS, draw))
    logs = [logged_conversation(row["prompt"], row["order"], draw) for row in customers(LOGGED_ITEMS, draw)]
    (folder / "support_logs.jsonl").write_text("".join(json.dumps({"messages": log}) + "\n" for log in logs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
