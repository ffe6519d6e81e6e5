version: 1
models:
  large:
    model: org/large
    replicas: 3
    cpus: 8
    gpus: 2
    drafted_by: org/small
    options:
      tensor_parallel_size: 2
      quantization: int8
      draft_mode: parallel
      verify: partial
      kv_budget: 1024
      max_num_seqs: 16
  org/small:
