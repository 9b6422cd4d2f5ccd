# On each of 32 machines:
# torchrun --nnodes 32 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_MACHINE:29400 \
#     -m gpt2b_cli train examples/launch/2b_on_256_gpus.yaml --data corpus/ --cache-dir cache/ --output-dir 2b
preset: 2b
batch_tokens: 4194304
train_tokens: 200B
per_device_train_batch_size: 8
fsdp_size: 8  # sharded within a machine, and copied across machines
save_steps: 2000
