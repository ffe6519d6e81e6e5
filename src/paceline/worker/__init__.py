"""A worker of tensor parallelism, which is any rank but 0."""
