"""What benchmarks/gpu_check measured on one H100 (80 GB, HBM3), with dummy weights. Each figure is one run."""

# Microseconds with a cold cache, by format.
PRODUCT_SHAPE = 28672, 4096  # outputs and inputs
PRODUCT_ROWS = 1, 16, 64, 256, 2048
PRODUCTS = {
    "bfloat16": (81.4, 82.7, 86.6, 101, 615),
    "q4_k": (29.0, 29.6, 44.4, 100, 663),
    "q6_k": (38.8, 40.1, 47.0, 99.4, 684),
    "w4_g128": (27.2, 27.6, 42.6, 98.9, 656),
    "q8_0": (47.5, 48.4, 50.4, 118, 734),
    "int8": (46.4, 46.9, 49.0, 111, 689),
    "fp8_g128": (45.8, 46.3, 47.8, 103, 696),
    "fp8": (54.5, 53.0, 47.7, 66.0, 402),
}

# Microseconds for a layer of the 8B with the writing of its KV, by requests, the rows of each, and its whole length.
ATTENTION = {
    (1, 2048, 2048): 115,
    (1, 2048, 8192): 487,
    (1, 2048, 32768): 1840,
    (1, 1, 60000): 100,
    (1, 16, 60000): 96.6,
    (1, 32, 60000): 102,
    (1, 64, 60000): 152,
    (6, 32, 60000): 576,
    (8, 32, 512): 27.2,
    (1, 1, 512): 9.36,
    (32, 1, 512): 35.4,
    (128, 1, 512): 104,
    (32, 1, 4096): 197,
}
REFRESH = {(32, 60000): 22, (48, 60000): 46}  # the microseconds that it adds to a layer, by rows and length

# Milliseconds of `profiling.time_pass`, by model and quantization.
PASS_ROWS = 1, 8, 16, 32, 64, 128, 256, 512, 1024
PASSES = {
    ("8B", "none"): (6.21, 6.4, 6.52, 6.59, 6.74, 7.43, 9.46, 15.08, 29.55),
    ("8B", "int8"): (3.89, 4.01, 4.14, 4.21, 5.0, 6.64, 11.67, 20.05, 33.06),
    ("8B", "Q4_K_M"): (3.11, 3.23, 3.35, 3.65, 4.77, 6.21, 10.7, 18.65, 30.46),
    ("32B", "fp8"): (13.41, 14.03, 14.26, 15.02, 16.16, 18.67, 23.93, 41.34, 75.29),
}

# Tokens/s with no drafter, by model and quantization, and then by requests and the tokens of each prompt.
DECODE = {
    ("8B", "none"): {(1, 512): 149, (32, 512): 3932, (32, 128): 4271},
    ("8B", "int8"): {(1, 512): 234, (32, 512): 5764, (32, 128): 6514},
    ("8B", "Q4_K_M"): {(1, 512): 286, (32, 512): 6373, (32, 128): 7338},
    ("32B", "fp8"): {(1, 512): 71, (32, 512): 1847, (32, 128): 1995},
}

# Tokens/s, by model and quantization, and then by the prompt's tokens.
PREFILL = {
    ("8B", "none"): {2048: 41700, 20000: 29200, 60000: 18700},
    ("8B", "int8"): {2048: 36200},
    ("8B", "Q4_K_M"): {2048: 39500},
    ("32B", "fp8"): {2048: 15200},
}

# Speed over no drafter, by setup and draft mode, and then by requests. Drafts were made up, on the host's time.
SPEEDUPS = {
    ("8B-head", None): {1: 3.17, 8: 2.8, 32: 2.18, 128: 1.38},
    ("8B-q4-head", None): {1: 2.45, 8: 1.89, 32: 1.39, 128: 0.82},
}

# Tokens/s of the 8B with a head, by requests and the tokens of each prompt.
LONG_CONTENDERS = "plain", "full", "partial", "deferred"
LONG = {
    (1, 10000): (137, 456, 414, 446),
    (1, 30000): (122, 404, 373, 389),
    (1, 60000): (105, 328, 361, 323),
}
