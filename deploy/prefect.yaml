# Each flow as a deployment, on the CPU or the GPU work pool. `register.py` makes the pools and applies this file.
name: rlhf

# Read on the worker: the folder that has its copy of the recipes and their files.
pull:
  - prefect.deployments.steps.set_working_directory: {directory: "{{ $RLHF_PROJECT }}"}

definitions:
  cpu: &cpu {name: cpu, work_pool: {name: rlhf-cpu}, parameters: {recipe: recipe.yaml}}
  gpu: &gpu {name: gpu, work_pool: {name: rlhf-gpu}, parameters: {recipe: recipe.yaml}}

deployments:
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.iterate}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.one_round}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.sft}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.revise}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.collect}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.train_reward}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.optimize}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.sweep}
  - {<<: *gpu, entrypoint: rlhf_pipeline.flows.flows.compare}
  - {<<: *cpu, entrypoint: rlhf_pipeline.flows.flows.one_round}
  - {<<: *cpu, entrypoint: rlhf_pipeline.flows.flows.collect}
  - {<<: *cpu, entrypoint: rlhf_pipeline.flows.flows.eval_reward, parameters: {}}
  - {<<: *cpu, entrypoint: rlhf_pipeline.flows.flows.promote, parameters: {}}
  - {<<: *cpu, entrypoint: rlhf_pipeline.flows.flows.review, parameters: {}}
