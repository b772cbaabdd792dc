# Expert parallelism inside FSDP: pairs of processes split each layer's experts, and tokens travel to theirs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2  # one for each GPU, over all machines; or pass --num_processes
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  # The processes that split the experts. Accelerate has no key for that, and hands this one on as it is written.
  fsdp_auto_wrap_policy: ep=2
