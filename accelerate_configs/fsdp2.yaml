# The language model's layers sharded over two GPUs. For more, add --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false # every process reads the tower's weights to name its feature cache
  fsdp_offload_params: false
mixed_precision: bf16
num_machines: 1
num_processes: 2
use_cpu: false
