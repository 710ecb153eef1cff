# A 1B model in full, on one GPU of 80 GB. It has never been run; `rlhf plan 1b` sizes it.
# The Llama models need `hf auth login`. UltraFeedback's preferences are model-labelled, by GPT-4.
name: 1b
policy: {model: meta-llama/Llama-3.2-1B-Instruct}
preferences:
  sources: [{source: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, voters: model}]
split: {heldout: 0.05, validation: 0.02, test: 0.05}
reward: {batch_size: 32}
optimize:
  steps: 200
  batch_size: 64
  max_new_tokens: 512
  checkpoint_every: 50
gold:
  judge: {kind: model, model: Skywork/Skywork-Reward-V2-Llama-3.1-8B}
  every: 50
  prompts: 512
storage: {keep_candidates: 2}
hardware:
  device: cuda
  memory: 80
  micro_batch_tokens: 8192
