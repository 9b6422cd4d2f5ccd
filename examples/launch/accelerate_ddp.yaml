# accelerate launch --config_file examples/launch/accelerate_ddp.yaml -m gpt2b_cli train ...
# Every GPU holds the whole model. Add --tp-size or --pp-size to `train` to split it.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the trainer chooses
