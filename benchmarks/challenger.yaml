# SmolLM2-360M challenges the champion of `rlhf run chat`, with a prompted and a served SmolLM2-135M as rivals.
# It is briefly trained, on that round's reward, so that it fits two CPU cores.
#
#   transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --host 127.0.0.1 --port 8741 &
#   rlhf run benchmarks/challenger.yaml --more 1
name: chat
policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  serving: {max_new_tokens: 320}
prompts: {source: ../flows/recipes/questions.txt}
split: {heldout: 0.2}
reward: {from: "chat/reward:1"}
optimize: {steps: 3, max_new_tokens: 48, loop_penalty: 0}
gold:
  judge: {kind: function, function: "../flows/recipes/chat_judge.py:score"}
  prompts: 32
  max_prompts: 32
  validation_prompts: 8
  best_of: null
  rivals:
    prompted: {model: HuggingFaceTB/SmolLM2-135M-Instruct, system: Answer with a numbered list of steps.}
    served:
      base_url: http://127.0.0.1:8741/v1
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      temperature: 0
      max_tokens: 320
      concurrency: 1
