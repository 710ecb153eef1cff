# For one GPU of 40 GB or more. It has never been run: `rlhf plan ultrafeedback` checks it against your machine.
# UltraFeedback's preferences are model-labelled, by GPT-4. Gold is a public reward model that PPO never sees.
name: ultrafeedback
policy: {model: Qwen/Qwen2.5-1.5B-Instruct}
preferences:
  sources: [{source: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, voters: model}]
split: {heldout: 0.05, validation: 0.02, test: 0.05}
reward:
  learning_rate: 1.0e-5
  batch_size: 32
  gate:
    benchmarks:
      rewardbench: {source: allenai/reward-bench, min_score: 0.6}
optimize:
  steps: 300
  batch_size: 64
  max_new_tokens: 512
  checkpoint_every: 50
  lora: {rank: 32, alpha: 64}
  learning_rate: 3.0e-5
gold:
  judge: {kind: model, model: Skywork/Skywork-Reward-V2-Qwen3-1.7B}
  every: 50
  prompts: 512
  validation_prompts: 256
hardware: {micro_batch_tokens: 4096, gradient_checkpointing: true}
