# A reward model from crowdworkers' votes on arguments, with the default training settings:
#   rlhf train-reward benchmarks/convarg.yaml --set 'preferences.sources=[PATH/train.parquet]'
#   rlhf eval-reward convarg/reward@latest --data PATH/test.parquet
name: convarg
policy: {model: distilbert/distilgpt2, serving: {max_new_tokens: 32}}   # its answers only set the reward's mean and deviation
reward: {model: sentence-transformers/all-MiniLM-L6-v2}
optimize: {max_new_tokens: 32}
