# The `support` recipe, learned through a reward model. Its judge stands in for people who rank whole conversations,
# and later tests the result. RL sees only the reward model that is learned from those ranks.
name: support-votes
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  serving: {max_new_tokens: 64}
prompts: {source: support_customers.csv}
split: {test: 0.25, heldout: 0.2}
environment:
  tools: [support_shop.py:look_up]
  user: {kind: function, function: "support_shop.py:customer"}
  max_turns: 4
sft: {sources: [support_logs.jsonl], batch_size: 8, learning_rate: 0.0001}
collect:
  prompts: 128
  judge: {kind: function, function: "support_shop.py:solved"}
reward: {model: sentence-transformers/all-MiniLM-L6-v2}
optimize: {steps: 8, max_new_tokens: 48}
gold:
  allow_longer: true  # solving a problem takes more words than brushing it off
  every: 4
  prompts: 64
  validation_prompts: 24
  best_of: null
