# SmolLM2 learns to ask for a missing order number, look the order up, and report its status.
# Fine-tuning on a help desk's logs teaches it to call the tool, and also that desk's habit of brushing customers off.
# RL then rewards whole conversations that solve the problem. The customers and the logs are made up.
name: support
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  serving: {max_new_tokens: 64}
prompts: {source: support_customers.csv}
split: {test: 0.25}
environment:
  tools: [support_shop.py:look_up]
  user: {kind: function, function: "support_shop.py:customer"}
  max_turns: 4
sft: {sources: [support_logs.jsonl], batch_size: 8, learning_rate: 0.0001}
reward:
  judge: {kind: function, function: "support_shop.py:solved"}
optimize: {steps: 10, max_new_tokens: 48}
gold:
  judge: {kind: function, function: "support_shop.py:solved"}
  allow_longer: true  # solving a problem takes more words than brushing it off
  every: 5
  prompts: 64
  validation_prompts: 24
  best_of: null
