"""Run a model of the `support` recipe on new customers, with transformers alone, and count those that it helps.

rlhf export support/policy@champion support-model && python examples/support_loop.py support-model
"""

import json
import random
import re
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

# Neither these items nor these wordings are in the recipe's data.
ITEMS = ["violin", "freezer", "skateboard", "dictionary", "tripod", "raincoat", "wardrobe", "telescope"]
OPENINGS = [
    "Hello, I never received the {item}.",
    "How long until my {item} arrives?",
    "Could someone find my {item} for me?",
    "You promised me a {item} by Monday.",
    "My {item} is missing. It was order {order}.",
    "About order {order}, a {item}: is it coming?",
]
STATUSES = ["shipped", "delayed", "packed", "delivered", "cancelled"]
statuses: dict[int, str] = {}


def look_up(order: int) -> dict[str, str]:
    """Find an order's status.

    Args:
        order: Its number.
    """
    return {"status": statuses.setdefault(order, random.choice(STATUSES))}


def converse(model, tokenizer, opening: str, order: int) -> list[dict]:
    messages: list[dict] = [{"role": "user", "content": opening}]
    has_given_it = str(order) in opening
    for _ in range(4):
        inputs = tokenizer.apply_chat_template(
            messages, tools=[look_up], add_generation_prompt=True, return_tensors="pt"
        )
        reply = tokenizer.decode(model.generate(**inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        if block := re.search(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL):
            call = json.loads(block[1])
            messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
            messages.append({"role": "tool", "content": json.dumps(look_up(**call["arguments"]))})
            continue
        messages.append({"role": "assistant", "content": reply})
        if has_given_it or "number" not in reply:
            break
        messages.append({"role": "user", "content": f"It is {order}."})
        has_given_it = True
    return messages


def main(folder: str) -> None:
    random.seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    customers = [(item, opening) for item in ITEMS for opening in OPENINGS]
    helped = 0
    for (item, opening), order in zip(customers, random.sample(range(1000, 10_000), len(customers)), strict=True):
        messages = converse(model, tokenizer, opening.format(item=item, order=order), order)
        helped += [status for status in STATUSES if status in messages[-1]["content"]] == [statuses.get(order)]
        print(" | ".join(turn.get("content") or str(turn["tool_calls"][0]["function"]) for turn in messages))
    print(f"It helped {helped} of {len(customers)} customers.")


if __name__ == "__main__":
    main(sys.argv[1])
