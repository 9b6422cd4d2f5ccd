# torchrun --nproc-per-node 8 -m gpt2b_cli train examples/launch/2b_on_8_gpus.yaml --data corpus/ --output-dir 2b
preset: 2b
batch_tokens: 524288
train_tokens: 40B
per_device_train_batch_size: 8
fsdp_size: 8
save_steps: 2000
