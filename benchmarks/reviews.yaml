# The demo's task with only models, a judge and sizes set: `rlhf run benchmarks/reviews.yaml`.
name: reviews
policy: {model: distilbert/distilgpt2, serving: {temperature: 1, max_new_tokens: 20}}
prompts: {source: ../flows/recipes/review_openings.txt}
collect:
  prompts: 256
  judge: {kind: model, model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
reward: {model: sentence-transformers/all-MiniLM-L6-v2}
optimize: {steps: 14, max_new_tokens: 20}
gold: {every: 7, prompts: 192, validation_prompts: 48}
