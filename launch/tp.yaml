# Tensor parallelism inside FSDP: pairs of processes split each matmul and the vocabulary. Keep it within a node.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2  # one for each GPU, over all machines; or pass --num_processes
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
parallelism_config:
  parallelism_config_tp_size: 2  # or pass --parallelism_config_tp_size
