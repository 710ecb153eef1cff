# distilgpt2 learns to finish the opening of a review favourably.
# A sentiment classifier ranks its answers and is the gold judge. PPO sees only the reward model learned from the ranks.
name: demo
rounds: 2
policy:
  model: distilbert/distilgpt2
  stop_after: [".", "!", "?", "\n"]   # an answer is the rest of one sentence
  serving: {temperature: 1, top_k: 0, max_new_tokens: 40}
prompts: {source: review_openings.txt}
split: {heldout: 0.15, validation: 0.05, test: 0.3}
collect:
  prompts: 384
  responses: 4
  judge: {kind: model, model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
reward:
  model: sentence-transformers/all-MiniLM-L6-v2
  format: plain
  max_length: 64
  batch_size: 4
  learning_rate: 2.0e-4
optimize:
  steps: 24
  batch_size: 32
  max_new_tokens: 20
  checkpoint_every: 8
  group_size: 1
  gae_lambda: 0.95
  learning_rate: 1.0e-4
  frozen_layers: 3
  kl: {beta: 0.2}   # at 0.05 nearly every answer becomes "is great.", and the guards refuse it
  max_kl: 20
  critic: {learning_rate: 1.0e-3}
gold: {every: 8, prompts: 256, validation_prompts: 96}
