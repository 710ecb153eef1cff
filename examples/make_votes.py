"""Writes `votes.csv`, which the tutorial and the notebook learn from. Run it in this folder.

distilgpt2 finishes the opening of a review four times. A sentiment classifier picks the most and the least favourable
ending, and those two make a row. So the votes are model-labelled.
"""

import random
import re
from pathlib import Path

import pandas as pd

import rlhf_core as rlhf

OPENINGS = Path(__file__).parents[1] / "flows/recipes/review_openings.txt"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENDINGS = 4
# distilgpt2 learned from the open web. Endings with a name, a number or one of these words are left out.
PLAIN = r"(?:[a-z ,.!?'-]|\bI\b)*[a-z][.!?]?"
COARSE = r"fuck|shit|bitch|damn|crap|\bass\b|sex|porn|rape|racis|gay|kill|murder|terror|slave"

draw = random.Random(0)
openings = draw.sample(OPENINGS.read_text().splitlines(), 900)
prompts = [opening for opening in openings for _ in range(ENDINGS)]
answers = rlhf.load_policy("distilbert/distilgpt2").generate(prompts, max_new_tokens=12, temperature=0.8)
endings = [re.split(r"(?<=[.!?])|\n", answer)[0] for answer in answers]
scores = rlhf.load_reward(CLASSIFIER, label="POSITIVE", format="plain").score(prompts, endings)

table = pd.DataFrame({"prompt": prompts, "ending": endings, "score": scores})
table = table[table["ending"].str.fullmatch(PLAIN) & ~table["ending"].str.contains(COARSE)]
rows = []
for prompt, group in table.groupby("prompt", sort=False):
    best = group.loc[group["score"].idxmax(), "ending"]
    worst = group.loc[group["score"].idxmin(), "ending"]
    if best != worst:
        rows.append(draw.choice([(prompt, best, worst, "a"), (prompt, worst, best, "b")]))
pd.DataFrame(rows, columns=["prompt", "response_a", "response_b", "winner"]).to_csv("votes.csv", index=False)
