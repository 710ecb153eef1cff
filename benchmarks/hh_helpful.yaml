# A chat model and nothing but a file of people's preferences, sized for two CPU cores:
#   rlhf run benchmarks/hh_helpful.yaml --set 'preferences.sources=[PATH/pairs.jsonl]'
name: hh-helpful
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_prompt_tokens: 128, serving: {max_new_tokens: 320}}
split: {heldout: 0.15}
reward: {model: sentence-transformers/all-MiniLM-L6-v2, max_length: 128}
optimize: {steps: 16, max_new_tokens: 48}
gold: {every: 16, prompts: 64, max_prompts: 192, validation_prompts: 16}
