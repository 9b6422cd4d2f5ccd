# accelerate launch --config_file examples/launch/accelerate_fsdp.yaml -m gpt2b_cli train ...
# The same as `train --fsdp`: weights, gradients and optimizer state are sharded over all GPUs, block by block.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the trainer chooses
