# The tutorial's recipe: distilgpt2 learns from a CSV of votes to finish a review favourably.
name: reviews
policy:
  model: distilbert/distilgpt2
  stop_after: [".", "!", "?", "\n"]   # an answer is the rest of one sentence
preferences: {sources: [votes.csv]}
reward: {model: sentence-transformers/all-MiniLM-L6-v2}
optimize: {steps: 14, max_new_tokens: 16}
gold: {every: 7, prompts: 128, validation_prompts: 48}
