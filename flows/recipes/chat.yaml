# SmolLM2 learns to get to the steps: to answer with a list, and not with a long preamble.
# The judge ranks the model's own answers, and later tests the result. PPO sees only the reward model learned from the
# ranks. To save time it trains on the first 48 tokens, but it is tested on whole answers.
# Only models, a judge and sizes are set, for two CPU cores. The questions are model-written.
name: chat
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  serving: {max_new_tokens: 320}
prompts: {source: questions.txt}
split: {heldout: 0.2}
collect:
  prompts: 192
  judge: {kind: function, function: "chat_judge.py:score"}
reward: {model: sentence-transformers/all-MiniLM-L6-v2}
optimize: {steps: 14, max_new_tokens: 48}
gold: {every: 14, prompts: 48, validation_prompts: 16}
