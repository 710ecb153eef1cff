# A 70B model with LoRA, on two machines of eight 80 GB GPUs. It has never been run; `rlhf plan 70b-lora` sizes it.
# The Llama models need `hf auth login`. UltraFeedback's preferences are model-labelled, by GPT-4.
name: 70b-lora
policy: {model: meta-llama/Llama-3.3-70B-Instruct}
preferences:
  sources: [{source: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, voters: model}]
split: {heldout: 0.05, validation: 0.02, test: 0.05}
reward: {model: meta-llama/Llama-3.1-8B-Instruct, batch_size: 32, lora: {}}
optimize:
  steps: 200
  batch_size: 64
  max_new_tokens: 512
  checkpoint_every: 50
  lora: {}
gold:
  judge: {kind: model, model: Skywork/Skywork-Reward-V2-Llama-3.1-8B}
  every: 50
  prompts: 512
storage: {keep_candidates: 2}
hardware:
  device: cuda
  memory: 80
  ray: auto
  nodes: 2
  processes: 8
  strategy: fsdp
  gather_to_sample: false  # 140 GB fit no GPU, so sampling is slow
  gradient_checkpointing: true
