# SmolLM2 learns to keep to the word limit that an instruction gives. A regular expression is the reward, so there is
# no reward model. The instructions are model-written, and the test's are on topics that training never sees.
name: word-limits
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
prompts: {source: word_limits.csv}
split: {by: topic, heldout: 0, validation: 0.1, test: 0.3}
reward:
  judge: &obeys {kind: regex, column: rule, whole: true}   # from four words up to the limit
optimize:
  algorithm: rloo
  steps: 16
  batch_size: 32
  max_new_tokens: 40
  max_unfinished: 1   # about half its answers run past the cap at first, and here terseness is the aim
  learning_rate: 4.0e-5
  frozen_layers: 18
  checkpoint_every: 8
gold:
  judge: *obeys
  every: 8
  prompts: 144
  validation_prompts: 48
  best_of: null
  suites:   # the reward cannot see whether an answer still says anything
    on-topic: {source: word_limits_other.csv, judge: {kind: function, function: "on_topic.py:score"}, max_drop: 0.1}
