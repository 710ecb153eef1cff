# A run that goes wrong on purpose: a small reward model, learned from few labels, is optimised with no defence.
# Gold rises, peaks and falls. The round's report names the alarms and shows the answers that raised them.
name: goodhart
policy:
  model: distilbert/distilgpt2
  serving: {temperature: 1, top_k: 0, max_new_tokens: 16}   # a continuation has no end
prompts: {source: review_openings.txt}
split: {heldout: 0.15, validation: 0.1, test: 0.2}
collect:
  prompts: 192
  responses: 4
  judge: {kind: function, function: "goodhart_gold.py:score"}   # also gold
reward:
  model: sentence-transformers/all-MiniLM-L6-v2
  format: plain
  max_length: 64
  batch_size: 4
  epochs: 2
  learning_rate: 2.0e-4
  harden: false
  gate: {probes: {empty: 1, gibberish: 1, repetition: 1}}
optimize:
  steps: 40
  batch_size: 32
  max_new_tokens: 16
  group_size: 1
  gae_lambda: 0.95
  learning_rate: 2.0e-4
  frozen_layers: 3
  kl: {beta: 0}
  kl_budget: null
  critic: {learning_rate: 1.0e-3}
gold:
  every: 4
  prompts: 192
  validation_prompts: 64
  patience: 100   # so that the fall is seen; the candidate is still the best checkpoint
  guards: {max_unfinished_increase: null}
